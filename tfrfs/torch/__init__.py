"""Training with PyTorch. Needs the extra `tfrfs[torch]`."""

from tfrfs.errors import require

require("torch", "torch")

from tfrfs.torch.dataset import Dataset  # noqa: E402
from tfrfs.torch.decoder import Decoder  # noqa: E402
from tfrfs.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "Dataset", "Decoder"]
