"""An OpenAI-compatible endpoint: `keelrl serve`, and training any agent through it."""

import attrs

__all__ = ["Endpoint"]


@attrs.frozen
class Endpoint:
    """The arguments of an OpenAI client. In training, the key is one episode's, and dies with it."""

    base_url: str
    api_key: str = attrs.field(repr=False)
    model: str
