"""One episode, from its prompt to its last turn."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs

from keelrl import Completion, DataError, WorkerError
from keelrl_train import seeds
from keelrl_train.config.sections import EnvironmentConfig
from keelrl_train.data.dataset import Overlong, Row, require_length
from keelrl_train.data.rendering import Renderer, Text, Tools, as_messages
from keelrl_train.rollout.calls import Caller
from keelrl_train.rollout.drivers import Sample
from keelrl_train.rollout.episodes import Episode
from keelrl_train.rollout.sessions import Session, Sessions

LOGGER = logging.getLogger("keelrl.train")


@attrs.frozen
class Prompt:
    """A row of the data, ready to be sampled from."""

    row: Row
    given: Any = None
    """As the data or the environment gave it."""
    text: Text = ""
    ids: list[int] = attrs.field(factory=list)
    """Empty if only the episode itself will tell."""
    index: int = 0
    """Of the row, in its split."""


@attrs.define
class Rules:
    """What all episodes of a task share."""

    renderer: Renderer
    sessions: Sessions
    prompt_key: str
    max_length: int
    options: EnvironmentConfig
    _has_logged: bool = False

    async def open(self, row: Row, call: Caller) -> Session:
        return await self.sessions.open(row, self.prompt_key, self.renderer.for_row(row), call)

    async def prompt(self, session: Session, row: Row, call: Caller) -> Prompt:
        given = await session.reset(call)
        text = session.renderer.prepare(given)
        ids = session.renderer.prompt(text, _tools(session))
        limit = min(self.max_length - 1, self.renderer.config.max_prompt_tokens or self.max_length)
        require_length(ids, limit, "the prompt")
        return Prompt(row, given, text, ids)

    async def try_out(self, session: Session, row: Row, call: Caller) -> Prompt:
        """Return the prompt of a session that is not played."""
        try:
            prompt = await self.prompt(session, row, call)
        except DataError:
            with suppress(DataError):
                await session.close(call)
            raise
        await session.close(call)
        session.release()
        return prompt

    @contextmanager
    def failing(self, episode: Episode) -> Iterator[None]:
        """Let an error of the user's code end only this episode, if the config says so."""
        try:
            yield
        except DataError as error:
            is_skipped = isinstance(error, Overlong) and self.renderer.config.overlong == "skip"
            if isinstance(error, WorkerError) or not (is_skipped or self.options.on_error == "drop"):
                raise
            episode.fail(error)
            if not self._has_logged:
                self._has_logged = True
                LOGGER.warning("An episode is dropped. Later ones are only counted. %s", error, exc_info=error)


class Play:
    """The model and a session take turns. Sampled tokens are appended to, and never tokenized again."""

    def __init__(self, prompt: Prompt, seed: int, rules: Rules) -> None:
        self.row = prompt.row
        self.episode = Episode(prompt=prompt.given)
        self.session: Session | None = None
        self._prompt, self._seed, self._rules = prompt, seed, rules

    async def run(self, sample: Sample, call: Caller) -> None:
        with self._rules.failing(self.episode):
            session = self.session = await self._rules.open(self.row, call)
            prompt = self._prompt
            if session.instance is not None or not prompt.ids:
                prompt = await self._rules.prompt(session, self.row, call)
            await self._take_turns(prompt, session, sample, call)
            await session.finish(self.episode, call)

    async def close(self, call: Caller) -> None:
        if self.session is not None:
            with self._rules.failing(self.episode):
                await self.session.close(call)

    async def _take_turns(self, prompt: Prompt, session: Session, sample: Sample, call: Caller) -> None:
        episode, options, history = self.episode, self._rules.options, prompt.text
        limit = min(self._rules.max_length, len(prompt.ids) + (options.max_tokens or self._rules.max_length))
        episode.prompt = prompt.given
        episode.conversation = _plain(prompt.text)
        episode.prompt_messages = len(episode.conversation)
        episode.append(prompt.ids)
        while True:
            reply = _cut(await sample(episode.ids, seeds.derive(self._seed, episode.turns)), limit - len(episode.ids))
            episode.append(reply.token_ids, reply.logprobs)
            episode.count_turn(reply, session.renderer)
            message, feedback = await session.step(episode, reply.token_ids, call)
            episode.conversation.append(message)
            if feedback.done:
                return
            observation, bridge = feedback.observation, None
            with suppress(Overlong):
                bridge = session.renderer.bridge(history, episode.ids[-1], observation, session.tools, message)
            if bridge is None or episode.turns >= options.max_turns or len(episode.ids) + len(bridge) >= limit:
                episode.truncated = True
                return
            episode.append(bridge)
            episode.conversation += _plain(observation)
            if not isinstance(observation, str) and not isinstance(history, str):
                history = [*history, message, *observation]


def _tools(session: Session) -> Tools:
    return session.tools or session.row.get("tools")


def _cut(reply: Completion, room: int) -> Completion:
    return Completion(
        token_ids=reply.token_ids[:room],
        logprobs=reply.logprobs[:room],
        weights_versions=reply.weights_versions[:room],
        truncated=reply.truncated or len(reply.token_ids) > room,
    )


def _plain(text: str | Sequence[Any]) -> list[dict[str, Any]]:
    """Return messages that JSON can hold, and that the environment can no longer change."""
    messages: list[dict[str, Any]] = json.loads(json.dumps(as_messages(text, "user"), default=str))
    return messages
