"""Episodes that an agent plays by itself, through a server that a plugin provides."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import attrs

from keelrl import Completion, DataError, GenerationConfig, PluginError, discovery
from keelrl_train.config.sections import AgentConfig
from keelrl_train.data.rendering import Renderer
from keelrl_train.hookspecs import AGENT_SERVERS
from keelrl_train.rollout.calls import Caller
from keelrl_train.rollout.drivers import Submit
from keelrl_train.rollout.episodes import Episode, TokenRow
from keelrl_train.rollout.parsing import ReplyParser
from keelrl_train.rollout.play import Play, Sample
from keelrl_train.rollout.rewards.scoring import finite
from keelrl_train.rollout.sessions import Prompt, Rules
from keelrl_train.user_code import load_callable

WHO = "The agent"


@attrs.frozen
class ChatModel:
    """What a server must know of a model, beside how to sample from it."""

    name: str
    renderer: Renderer
    max_length: int
    generation: GenerationConfig

    @property
    def parser(self) -> ReplyParser:
        return ReplyParser(self.renderer)


class AgentServer(Protocol):
    """Lets agents call the policy, and records what it samples for them."""

    def __init__(self, model: ChatModel, host: str, port: int) -> None:
        """Start to listen."""

    def record(self, episode: Episode, submit: Submit, seed: int) -> AbstractContextManager[Any]:
        """Give an agent its endpoint. On the way out that is closed, and `episode` has the tokens and the messages."""

    def close(self) -> None: ...


def add_turn(episode: Episode, prompt: list[int], reply: Completion, model: ChatModel) -> int:
    """Record a response in the longest row that its prompt begins with, or in a new one, which becomes the last row.

    Return how many tokens of the prompt are new to that row.
    """
    rows = [*episode.earlier_rows, TokenRow(ids=episode.ids, scored=episode.scored, logprobs=episode.logprobs)]
    begun = [row for row in rows if prompt[: len(row.ids)] == row.ids]
    last = max(begun, key=lambda row: len(row.ids), default=TokenRow())
    episode.earlier_rows = [row for row in rows if row is not last]
    episode.ids, episode.scored, episode.logprobs = last.ids, last.scored, last.logprobs
    news = prompt[len(last.ids) :]
    episode.append(news)
    episode.append(reply.token_ids, reply.logprobs)
    episode.count_turn(reply, model.renderer)
    return len(news)


class Agent:
    """The user's function, and its server, which runs from the first episode until `close`."""

    # Training and evaluation have an `Agent` each, but only one port. They are known by the renderer that they share.
    _servers: ClassVar[dict[Renderer, AgentServer]] = {}

    def __init__(self, config: AgentConfig, model: ChatModel) -> None:
        self.function: Callable[..., Any] = load_callable(config.function, "agent")
        if not discovery.names(AGENT_SERVERS):
            raise PluginError("agent: this needs a server. Install keelrl-plugin-agents, or the extra keelrl[agents].")
        self._kind: type[AgentServer] = discovery.load(AGENT_SERVERS, config.server)
        self._config, self._model = config, model

    def server(self) -> AgentServer:
        if self._model.renderer not in self._servers:
            self._servers[self._model.renderer] = self._kind(self._model, self._config.host, self._config.port)
        return self._servers[self._model.renderer]

    def close(self) -> None:
        if server := self._servers.pop(self._model.renderer, None):
            server.close()


class AgentPlay(Play):
    def __init__(self, prompt: Prompt, seed: int, rules: Rules, agent: Agent, submit: Submit) -> None:
        super().__init__(prompt, seed, rules)
        self.episode.prompt = copy.deepcopy(prompt.row.get(rules.prompt_key))
        self._function = agent.function
        self._recording = agent.server().record(self.episode, submit, seed)

    async def run(self, sample: Sample, call: Caller) -> None:
        with self._rules.failing(self.episode):
            with self._recording as endpoint:
                result = await call(WHO, self._function, copy.deepcopy(dict(self.prompt.row)), endpoint)
            if not self.episode.turns:
                raise DataError(f"{WHO} got no reply from its endpoint. Does it use endpoint.base_url and api_key?")
            terms = result if isinstance(result, Mapping) else {} if result is None else {"agent": result}
            for name, reward in terms.items():
                self.episode.earn(str(name), finite(reward, WHO))
