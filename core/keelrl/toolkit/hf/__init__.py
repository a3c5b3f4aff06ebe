"""Read a Hugging Face folder."""

from typing import TYPE_CHECKING

from keelrl.lazy import lazy_exports

if TYPE_CHECKING:
    from keelrl.toolkit.hf.pretrained import Pretrained

__all__ = ["Pretrained"]

# Lazy, so that weights can be read without importing transformers.
__getattr__ = lazy_exports(__name__, {"Pretrained": ".pretrained"})
