"""Giving a new local file or folder the owner, mode and attributes of another, as far as the system allows."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

LABEL = "user.tfrfs.label"
EFFECTIVE_IDS = os.access in os.supports_effective_ids

_ACL = "system.posix_acl_access"
_OTHER_ACCESS_RULES = ("system.nfs4_acl", "security.selinux")
# What a user without the privilege gets, and what filesystems without the feature answer.
_UNAVAILABLE = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENODATA}


@contextlib.contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNAVAILABLE:
            raise


def is_writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=EFFECTIVE_IDS)


def copy_access(descriptor: int, model: str, status: os.stat_result, mode: int) -> None:
    """Open a file that only its owner can use to those who can use `model`, and at no step to anyone else."""
    if sys.platform == "win32":
        return
    names = _attribute_names(model)
    if not _copy_owner(descriptor, status):
        # Members of the model's group now count as others, and the reverse, so each gets only what both had.
        shared = 0 if _ACL in names else mode >> 3 & mode & 0o7
        mode, names = mode & ~0o2077 | shared * 0o11, []
    if _ACL not in names:
        _drop_inherited_acl(descriptor)
    elif not _copy_attribute(descriptor, model, _ACL):
        mode &= ~0o77  # The group's bits were the ACL's mask, and the ACL may have denied someone.
    for name in set(names).intersection(_OTHER_ACCESS_RULES):
        _copy_attribute(descriptor, model, name)
    with where_supported():
        os.fchmod(descriptor, mode)


def copy_user_attributes(descriptor: int, model: str) -> None:
    for name in _attribute_names(model):
        if name.startswith("user.") and name != LABEL:
            _copy_attribute(descriptor, model, name)


def write_label(descriptor: int, label: str) -> None:
    if sys.platform == "linux":
        with where_supported():
            os.setxattr(descriptor, LABEL, label.encode())


def read_label(path: str) -> str | None:
    if sys.platform == "linux":
        with where_supported():
            return os.getxattr(path, LABEL).decode(errors="replace")
    return None


def _copy_owner(descriptor: int, status: os.stat_result) -> bool:
    """Return whether the file now has the model's group. Only root can also give it to another owner."""
    own = os.fstat(descriptor)
    if (own.st_uid, own.st_gid) != (status.st_uid, status.st_gid):
        for owner in (status.st_uid, -1):
            with where_supported():
                os.fchown(descriptor, owner, status.st_gid)
                return True
    return own.st_gid == status.st_gid


def _attribute_names(path: str) -> list[str]:
    if sys.platform == "linux":
        with where_supported(), contextlib.suppress(FileNotFoundError):
            return os.listxattr(path)
    return []


def _copy_attribute(descriptor: int, model: str, name: str) -> bool:
    if sys.platform == "linux":
        with where_supported(), contextlib.suppress(FileNotFoundError):
            os.setxattr(descriptor, name, os.getxattr(model, name))
            return True
    return False


def _drop_inherited_acl(descriptor: int) -> None:
    if sys.platform == "linux":
        with where_supported():
            os.removexattr(descriptor, _ACL)
