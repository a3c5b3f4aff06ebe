"""Read people's data files, and data sets on the Hugging Face Hub, as rows. Nothing here imports torch."""

from keelrl_train.data.readers.rows import Rows
from keelrl_train.data.readers.sources import open_rows

__all__ = ["Rows", "open_rows"]
