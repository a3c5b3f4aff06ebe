"""What a client needs to reach a server."""

import attrs


@attrs.frozen
class Endpoint:
    """The arguments of an OpenAI client. In training, the key is one episode's, and dies with it."""

    base_url: str
    api_key: str = attrs.field(repr=False)
    model: str
