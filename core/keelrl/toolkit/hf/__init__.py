"""Read a Hugging Face folder."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl.toolkit.hf.pretrained import Pretrained
    from keelrl.toolkit.hf.value_head import VALUE_WEIGHT, load_value_head

__all__ = ["VALUE_WEIGHT", "Pretrained", "load_value_head"]

# Lazy, so that weights can be read without importing transformers.
__getattr__ = lazy_exports(
    __name__, {"Pretrained": ".pretrained", "VALUE_WEIGHT": ".value_head", "load_value_head": ".value_head"}
)
