"""Groups that are sampled across steps, while the weights change under them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import attrs

from keelrl import Policy
from keelrl_train import seeds
from keelrl_train.config.sections import TrainConfig
from keelrl_train.rollout.drivers import Sampler
from keelrl_train.rollout.episodes import Episode
from keelrl_train.rollout.play import Play
from keelrl_train.rollout.sessions import Prompt
from keelrl_train.rollout.task import Task
from keelrl_train.timing import Stopwatch


@attrs.define(eq=False)
class _Group:
    index: int
    """Of its prompt, in the split."""
    seed: int
    first_step: int | None = None
    plays: Sequence[Play] = ()
    ends: Sequence[Future[None]] = ()

    def has_ended(self) -> bool:
        return all(end.done() for end in self.ends)


class InFlight:
    """Keeps `max_staleness + 1` steps' worth of groups open, and hands out the oldest.

    No more are started than can be trained within the bound, so none is ever dropped, however long it is. A step
    that needs one waits for it, while the generator works on later ones too.
    """

    def __init__(self, task: Task, config: TrainConfig) -> None:
        self._task, self._config = task, config
        self._open: list[_Group] = []
        self._step_of_version: dict[int, int] = {}

    def take(
        self, policy: Policy, step: int, draw: Callable[[], tuple[list[Prompt], int]], clock: Stopwatch
    ) -> list[Episode]:
        """Return one step's worth of scored episodes. `draw` gives the next prompts, and a seed for them."""
        wanted = self._config.prompts_per_step
        if policy.weights_version not in self._step_of_version:
            with clock.phase("refit"):
                policy.refit()
        self._step_of_version[policy.weights_version] = step
        with clock.phase("generate"):
            self._top_up(Sampler.of(policy, allow_stale=True), step, draw)
            # Those that began together are due together. Among them, whichever end first go first.
            due = [group for group in self._open if group.first_step == self._open[0].first_step]
            self._task.episodes.wait_until(lambda: sum(group.has_ended() for group in due) >= wanted)
        taken = [group for group in due if group.has_ended()][:wanted]
        self._open = [group for group in self._open if group not in taken]
        with clock.phase("reward"):
            return self._task.score([play for group in taken for play in group.plays])

    def oldest_step(self, episodes: Sequence[Episode], step: int) -> int:
        """Return the step that began with the weights behind the oldest token of `episodes`."""
        versions = {version for episode in episodes for version in episode.versions}
        return min((self._step_of_version[version] for version in versions), default=step)

    def state(self) -> list[dict[str, int]]:
        """Return the prompts that are drawn but not trained on. No environment can be saved, so they start anew."""
        return [{"index": group.index, "seed": group.seed} for group in self._open]

    def restore(self, state: Sequence[Mapping[str, int]]) -> None:
        self._open = [_Group(saved["index"], saved["seed"]) for saved in state]
        self._step_of_version = {}

    def _top_up(self, sampler: Sampler, step: int, draw: Callable[[], tuple[list[Prompt], int]]) -> None:
        config, fresh = self._config, {}
        room = config.prompts_per_step * (1 + min(config.grpo.max_staleness, config.steps - step))
        while len(self._open) < room:
            prompts, seed = draw()
            for number, prompt in enumerate(prompts):
                self._open.append(_Group(prompt.index, seeds.derive(seed, "group", number)))
                fresh[prompt.index] = prompt
        for group in self._open[:room]:
            if group.first_step is None:
                prompt = fresh.get(group.index) or self._task.prompt(group.index)
                group.first_step = step
                group.plays = self._task.plays(sampler, [prompt], config.samples_per_prompt, group.seed)
                group.ends = [self._task.episodes.start(play, sampler.submit) for play in group.plays]
