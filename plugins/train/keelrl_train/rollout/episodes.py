"""Sample and score episodes. A single response is an episode of one turn."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs
import torch

from keelrl import BatchedDataDict, DataError
from keelrl_train import seeds
from keelrl_train.config.sections import EnvironmentConfig, RewardConfig
from keelrl_train.data.dataset import Examples, Row, Split, cell, require_length
from keelrl_train.data.rendering import Renderer, Text, Tools
from keelrl_train.rollout.environment import Environment, Feedback
from keelrl_train.rollout.rewards.scoring import Reward, finite
from keelrl_train.timing import Stopwatch
from keelrl_train.user_code import blamed, load_callable

Generate = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@attrs.define(kw_only=True)
class Episode:
    """Tokens exactly as they were sampled, and what they earned. It is plain data, so a checkpoint can hold it."""

    prompt: Any
    ids: list[int]
    scored: list[bool]
    logprobs: list[float]
    reply: str = ""
    """The text of the last turn."""
    turns: int = 0
    longest_turn: int = 0
    """In tokens."""
    truncated: bool = False
    reward: float = 0.0
    reward_terms: dict[str, float] = attrs.field(factory=dict)

    @property
    def prompt_length(self) -> int:
        return self.scored.index(True) if self.turns else len(self.ids)

    def append(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Add the model's tokens, which have logprobs, or the environment's."""
        self.ids += ids
        self.scored += [logprobs is not None] * len(ids)
        self.logprobs += [0.0] * len(ids) if logprobs is None else logprobs

    def earn(self, name: str, reward: float) -> None:
        self.reward += reward
        self.reward_terms[name] = self.reward_terms.get(name, 0.0) + reward


@attrs.frozen
class Prompt:
    """A row of the data, ready to be sampled from."""

    row: Row
    given: Any
    """As the data or the environment gave it."""
    text: Text
    ids: list[int]


@attrs.define
class _Play:
    episode: Episode
    seed: int
    limit: int
    history: Text
    environment: Environment | None


class Task:
    """The prompts of one split, with what answers and scores the responses to them."""

    def __init__(
        self,
        split: Split,
        renderer: Renderer,
        max_length: int,
        reward: Sequence[RewardConfig],
        environment: EnvironmentConfig | None,
    ) -> None:
        data = renderer.config
        self.renderer = renderer
        self.reward = Reward(reward, split, data.answer_key)
        self._environment = environment
        self._factory = environment and load_callable(environment.factory, "environment")
        self._max_length = max_length
        self._max_prompt_length = min(max_length - 1, data.max_prompt_tokens or max_length)
        self._prompt_key = data.prompt_key if environment else split.column(data.prompt_key, "Set data.prompt_key.")
        needed = {column for term in self.reward.terms for column in term.needs.values()}
        self._columns = [name for name in split.rows.columns if name != self._prompt_key or name in needed]
        # An environment may be costly to start, so its prompts are not checked ahead.
        self.prompts = Examples(split, self._encode, data, check_ahead=environment is None)

    def play(
        self, generate: Generate, prompts: Sequence[Prompt], samples: int, seed: int, clock: Stopwatch
    ) -> list[Episode]:
        """Return `samples` scored episodes for each prompt, side by side. They depend on `seed` and on nothing else."""
        repeated = [prompt for prompt in prompts for _ in range(samples)]
        seeds.seed_user_code(seed)
        with ExitStack() as environments:
            with clock.phase("reward"):
                plays = [self._begin(prompt, seeds.derive(seed, n), environments) for n, prompt in enumerate(repeated)]
            unfinished = plays
            while unfinished:
                with clock.phase("generate"):
                    self._reply(generate, unfinished)
                with clock.phase("reward"):
                    unfinished = [play for play in unfinished if self._answer(play)]
        episodes = [play.episode for play in plays]
        with clock.phase("reward"):
            self._score(episodes, [prompt.row for prompt in repeated])
        return episodes

    def sample(self, episode: Episode) -> dict[str, Any]:
        """Return an episode as text, for a person to read."""
        whole = episode.reply if episode.turns == 1 else self.renderer.decode(episode.ids[episode.prompt_length :])
        return {"prompt": episode.prompt, "completion": whole, "reward": episode.reward}

    def trial(self) -> Episode:
        """Play the first prompt without a model, which is taken to give the row's answer at every turn."""
        (prompt,) = next(self.prompts.chunks(1))
        answer = prompt.row.get(self.prompts.split.find(self.renderer.config.answer_key) or "")
        reply = self.renderer.encode(str(answer or "")) or self.renderer.encode("0")

        def recite(batch: Mapping[str, Any]) -> Mapping[str, Any]:
            ids = torch.cat([batch["input_ids"], torch.tensor([reply])], dim=1)
            return {
                "output_ids": ids,
                "logprobs": ids * 0.0,
                "unpadded_sequence_lengths": [ids.numel()],
                "truncated": [0],
            }

        return self.play(recite, [prompt], 1, 0, Stopwatch())[0]

    def _encode(self, row: Row) -> Prompt:
        for term in self.reward.terms:
            term.check(row)
        with ExitStack() as environments:
            return self._open(row, environments)[0]

    def _open(self, row: Row, environments: ExitStack) -> tuple[Prompt, Environment | None]:
        environment = None
        if self._environment and self._factory:
            with blamed("The environment"):
                environment = self._factory(**self._environment.options)
                environments.callback(getattr(environment, "close", lambda: None))
                given = environment.reset(dict(row))
        else:
            given = cell(row, self._prompt_key)
        text = self.renderer.prepare(given)
        ids = self.renderer.prompt(text, _tools(environment) or row.get("tools"))
        require_length(ids, self._max_prompt_length, "the prompt")
        return Prompt(row, given, text, ids), environment

    def _begin(self, prompt: Prompt, seed: int, environments: ExitStack) -> _Play:
        environment, limit = None, self._max_length
        if self._environment:
            prompt, environment = self._open(prompt.row, environments)
            limit = min(limit, len(prompt.ids) + (self._environment.max_tokens or limit))
        episode = Episode(prompt=prompt.given, ids=[], scored=[], logprobs=[])
        episode.append(prompt.ids)
        return _Play(episode, seed, limit, prompt.text, environment)

    def _reply(self, generate: Generate, plays: Sequence[_Play]) -> None:
        batch: BatchedDataDict[Any] = BatchedDataDict.from_sequences(play.episode.ids for play in plays)
        batch["seeds"] = torch.tensor([seeds.derive(play.seed, play.episode.turns) for play in plays])
        output = generate(batch)
        for index, play in enumerate(plays):
            episode, end = play.episode, int(output["unpadded_sequence_lengths"][index])
            reply = slice(len(episode.ids), min(end, play.limit))
            episode.append(output["output_ids"][index, reply].tolist(), output["logprobs"][index, reply].tolist())
            episode.reply = self.renderer.decode(episode.ids[reply])
            episode.truncated |= bool(output["truncated"][index]) or end > play.limit
            episode.longest_turn = max(episode.longest_turn, reply.stop - reply.start)
            episode.turns += 1

    def _answer(self, play: _Play) -> bool:
        """Show the last reply to the environment, and return whether the episode goes on."""
        episode = play.episode
        if play.environment is None or self._environment is None:
            return False
        with blamed("The environment"):
            feedback = play.environment.step(episode.reply)
        if not isinstance(feedback, Feedback):
            raise DataError(f"The environment's step must return a keelrl_train.Feedback, not {feedback!r:.80}.")
        episode.earn("environment", finite(feedback.reward, "The environment"))
        if feedback.done:
            return False
        bridge = self.renderer.bridge(play.history, episode.ids[-1], feedback.observation, _tools(play.environment))
        if episode.turns >= self._environment.max_turns or len(episode.ids) + len(bridge) >= play.limit:
            episode.truncated = True
            return False
        episode.append(bridge)
        if not isinstance(feedback.observation, str) and not isinstance(play.history, str):
            play.history = [*play.history, {"role": "assistant", "content": episode.reply}, *feedback.observation]
        return True

    def _score(self, episodes: Sequence[Episode], rows: Sequence[Row]) -> None:
        columns = {name: [row.get(name) for row in rows] for name in self._columns}
        columns["prompts"] = [episode.prompt for episode in episodes]
        columns["completions"] = [episode.reply for episode in episodes]
        columns["completion_ids"] = [episode.ids[episode.prompt_length :] for episode in episodes]
        for episode, (total, terms) in zip(episodes, self.reward.score(columns), strict=True):
            episode.reward += total
            episode.reward_terms |= terms


def _tools(environment: Environment | None) -> Tools:
    return getattr(environment, "tools", None)
