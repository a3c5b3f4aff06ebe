"""Sampling, for every backend and generator."""

from keelrl.compat import moved_names
from keelrl.toolkit.generation.decoding import Decoder, TreeDecoder
from keelrl.toolkit.generation.sampling import Request, Response, StopRule

__all__ = ["Decoder", "Request", "Response", "StopRule", "TreeDecoder"]

__getattr__ = moved_names(__name__)
