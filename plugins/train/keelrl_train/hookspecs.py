"""The hook of this plugin."""

from collections.abc import Mapping
from typing import Protocol

from keelrl import hookspec

ALGORITHMS = "keelrl_algorithms"


class TrainHooks(Protocol):
    @hookspec
    def keelrl_algorithms(self) -> Mapping[str, type | str]:
        """Name subclasses of `keelrl_train.Algorithm`, for the key `algorithm` to choose from.

        One that has a `config_section` also claims the top-level key of its name.
        """
