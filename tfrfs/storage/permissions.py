"""Giving a new local file or folder the owner, mode and attributes of another, as far as the system allows."""

import contextlib
import errno
import os
import struct
import sys
from collections.abc import Callable, Iterator

LABEL = "user.tfrfs.label"

_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")  # A tag, the rights, and a user or group. Entries follow a 4-byte version.
_OWNER, _GROUP = (0x01, 2**32 - 1), (0x04, 2**32 - 1)
_NAMED_USER, _NAMED_GROUP, _OTHERS = 0x02, 0x08, 0x20
_OTHER_ACCESS_RULES = ("system.nfs4_acl", "security.selinux")
# What a user without the privilege gets, and what filesystems without the feature answer.
_UNAVAILABLE = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_UNAVAILABLE |= {errno.ENODATA} if sys.platform == "linux" else set()  # The file has no such attribute.


@contextlib.contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNAVAILABLE:
            raise


def is_writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def readers_of(path: str) -> tuple[int, int, int, bytes | None]:
    """What decides who may read a file."""
    status = os.stat(path)
    acl = os.getxattr(path, _ACL) if sys.platform == "linux" and _ACL in _attribute_names(path) else None
    return status.st_uid, status.st_gid, status.st_mode & 0o444, acl


def copy_access(descriptor: int, model: str, status: os.stat_result, mode: int) -> None:
    """Open a file that only its owner can use to those who can use `model`, and at no step to anyone else."""
    if sys.platform == "win32":
        return
    names = _attribute_names(model)
    owner, group = _copy_owner(descriptor, status)
    if _ACL in names:
        if not _copy_attribute(descriptor, model, _ACL, lambda acl: _acl_for(acl, status, owner, group)):
            mode &= ~0o77  # The group's bits were the ACL's mask, and the ACL may have denied someone.
    else:
        _drop_inherited_acl(descriptor)
        if group != status.st_gid:
            # Members of the model's group now count as others, and the reverse, so each gets only what both had.
            mode = mode & ~0o2077 | (mode >> 3 & mode & 0o7) * 0o11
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


def _copy_owner(descriptor: int, status: os.stat_result) -> tuple[int, int]:
    """Return the owner and group that the file has in the end. Only root can give it to another owner."""
    own = os.fstat(descriptor)
    if (own.st_uid, own.st_gid) != (status.st_uid, status.st_gid):
        for owner in (status.st_uid, own.st_uid):
            with where_supported():
                os.fchown(descriptor, owner, status.st_gid)
                return owner, status.st_gid
    return own.st_uid, own.st_gid


def _acl_for(acl: bytes, model: os.stat_result, owner: int, group: int) -> bytes:
    """The model's ACL for a file of another owner or group. The model's own keep their rights, by name."""
    rights = {(tag, name): granted for tag, granted, name in _ACL_ENTRY.iter_unpack(acl[4:])}
    if owner != model.st_uid:
        rights[_NAMED_USER, model.st_uid] = rights[_OWNER]
    if group != model.st_gid:
        rights[_NAMED_GROUP, model.st_gid] = rights.get((_NAMED_GROUP, model.st_gid), 0) | rights[_GROUP]
        for (tag, _), granted in rights.items():
            if tag in (_NAMED_GROUP, _OTHERS):  # A member of the new group may have been any of these.
                rights[_GROUP] &= granted
    return acl[:4] + b"".join(_ACL_ENTRY.pack(tag, granted, name) for (tag, name), granted in sorted(rights.items()))


def _attribute_names(path: str) -> list[str]:
    if sys.platform == "linux":
        with where_supported(), contextlib.suppress(FileNotFoundError):
            return os.listxattr(path)
    return []


def _copy_attribute(descriptor: int, model: str, name: str, adapt: Callable[[bytes], bytes] = bytes) -> bool:
    if sys.platform == "linux":
        with where_supported(), contextlib.suppress(FileNotFoundError):
            os.setxattr(descriptor, name, adapt(os.getxattr(model, name)))
            return True
    return False


def _drop_inherited_acl(descriptor: int) -> None:
    if sys.platform == "linux":
        with where_supported():
            os.removexattr(descriptor, _ACL)
