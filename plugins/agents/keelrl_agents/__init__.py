"""An OpenAI-compatible endpoint: `keelrl serve`, and training any agent through it."""

from keelrl_agents.endpoint import Endpoint

__all__ = ["Endpoint"]
