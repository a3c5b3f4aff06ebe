"""One episode, from its prompt to its last turn."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from keelrl import Completion
from keelrl_train import seeds
from keelrl_train.data.dataset import Overlong
from keelrl_train.data.rendering import as_messages
from keelrl_train.rollout.calls import Caller
from keelrl_train.rollout.episodes import Episode
from keelrl_train.rollout.sessions import Prompt, Rules, Session

Sample = Callable[[Sequence[int], int], Awaitable[Completion]]
"""From a prompt and a seed to the reply."""


class Play:
    """The model and a session take turns. Sampled tokens are appended to, and never tokenized again."""

    def __init__(self, prompt: Prompt, seed: int, rules: Rules) -> None:
        self.episode = Episode(prompt=prompt.given)
        self.session: Session | None = None
        self.prompt, self._seed, self._rules = prompt, seed, rules

    async def run(self, sample: Sample, call: Caller) -> None:
        with self._rules.failing(self.episode):
            session = self.session = await self._rules.open(self.prompt.row, call)
            if session.instance is not None or not self.prompt.ids:
                self.prompt = await session.prompt(call)
            await self._take_turns(self.prompt, session, sample, call)
            await session.finish(self.episode, call)

    async def close(self, call: Caller) -> None:
        """This is due whatever became of `run`."""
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
