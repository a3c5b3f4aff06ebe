"""What answers the model in one episode: nothing, an environment's `step`, or tools."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keelrl import ConfigError, DataError
from keelrl_train.config.sections import TrainConfig
from keelrl_train.data.dataset import Row, cell
from keelrl_train.data.rendering import Renderer, Tools, as_messages
from keelrl_train.rollout.calls import Caller, is_async
from keelrl_train.rollout.environment import Feedback
from keelrl_train.rollout.episodes import Episode
from keelrl_train.rollout.parsing import ReplyParser
from keelrl_train.rollout.rewards.scoring import finite
from keelrl_train.rollout.tools import Toolbox, methods_of
from keelrl_train.user_code import load_callable

WHO = "The environment"


class Session:
    """This one gives the row's prompt, and takes a single reply."""

    instance: Any = None
    """The user's environment."""
    is_async = False

    def __init__(self, row: Row, prompt_key: str, renderer: Renderer) -> None:
        self.row, self.prompt_key, self.renderer = row, prompt_key, renderer

    @property
    def tools(self) -> Tools:
        """Schemas for the chat template."""
        return None

    async def reset(self, call: Caller) -> Any:
        """Return the prompt."""
        return cell(self.row, self.prompt_key)

    async def step(self, episode: Episode, reply: Sequence[int], call: Caller) -> tuple[dict[str, Any], Feedback]:
        """Return the newest reply as a message, and the answer to it."""
        return {"role": "assistant", "content": episode.reply}, Feedback(done=True)

    async def finish(self, episode: Episode, call: Caller) -> None:
        """Pay what is due at the end, however it came."""

    async def close(self, call: Caller) -> None: ...

    def release(self) -> None:
        """Let another episode have the instance. Until then, rewards may read it."""


class StepSession(Session):
    """An `Environment`."""

    def __init__(self, row: Row, prompt_key: str, renderer: Renderer, instance: Any) -> None:
        super().__init__(row, prompt_key, renderer)
        self.instance = instance
        self.is_async = any(is_async(getattr(instance, name, None)) for name in ("reset", "step", "close"))

    @property
    def tools(self) -> Tools:
        return getattr(self.instance, "tools", None)

    async def reset(self, call: Caller) -> Any:
        return await call(WHO, self.instance.reset, dict(self.row))

    async def step(self, episode: Episode, reply: Sequence[int], call: Caller) -> tuple[dict[str, Any], Feedback]:
        feedback = await call(WHO, self.instance.step, episode.raw_reply)
        if not isinstance(feedback, Feedback):
            raise DataError(f"The environment's step must return a keelrl_train.Feedback, not {feedback!r:.80}.")
        episode.turn_rewards.append(finite(feedback.reward, WHO))
        episode.earn("environment", episode.turn_rewards[-1])
        return {"role": "assistant", "content": episode.reply}, feedback

    async def close(self, call: Caller) -> None:
        if hasattr(self.instance, "close"):
            await call(WHO, self.instance.close)


class ToolSession(Session):
    """Functions, and the methods of an environment in TRL's style. A reply that calls none ends the episode."""

    def __init__(
        self, row: Row, prompt_key: str, renderer: Renderer, toolbox: Toolbox, instance: Any, idle: list[Any]
    ) -> None:
        super().__init__(row, prompt_key, renderer)
        self.instance, self._toolbox, self._idle = instance, toolbox, idle
        own = [getattr(instance, name, None) for name in ("reset", "get_reward")]
        self.is_async = any(map(is_async, [*own, *toolbox.functions.values()]))
        self._parser = ReplyParser(renderer)
        self._is_sound = True

    @property
    def tools(self) -> Tools:
        return self._toolbox.schemas or None

    async def reset(self, call: Caller) -> Any:
        if self.instance is None:
            return as_messages(cell(self.row, self.prompt_key), "user")
        *earlier, last = as_messages(self.row.get(self.prompt_key) or "", "user")
        observation = await call(WHO, self.instance.reset, **self.row)
        if not isinstance(observation, str | None):
            raise DataError(f"The environment's reset must return text or None, not {observation!r:.80}.")
        if not (last["content"] or observation):
            raise DataError(f"the row has no {self.prompt_key!r}, and the environment's reset returned no text")
        return [*earlier, {**last, "content": last["content"] + (observation or "")}]

    async def step(self, episode: Episode, reply: Sequence[int], call: Caller) -> tuple[dict[str, Any], Feedback]:
        parsed = self._parser.parse(episode.ids[: -len(reply)], episode.raw_reply, self._toolbox.schemas)
        # Nine letters and digits, as Mistral's templates demand.
        ids = [f"call{episode.tool_calls + number:05d}" for number in range(len(parsed.calls))]
        message, results = parsed.message(ids), []
        if any(wanted.problem for wanted in parsed.calls):
            message["content"] = episode.raw_reply
        for id_, wanted in zip(ids, parsed.calls, strict=True):
            text, failed = await self._toolbox.run(wanted, call)
            text = text.encode(errors="replace").decode()  # The model can write half a surrogate pair, as an escape.
            results.append({"role": "tool", "tool_call_id": id_, "name": wanted.name, "content": text})
            episode.tool_calls += 1
            episode.tool_errors += failed
        self._is_sound &= not call.left_running
        return message, Feedback(results, done=not results)

    async def finish(self, episode: Episode, call: Caller) -> None:
        if hasattr(self.instance, "get_reward"):
            episode.earn(type(self.instance).__name__, finite(await call(WHO, self.instance.get_reward), WHO))

    def release(self) -> None:
        if self.instance is not None and self._is_sound:  # A call that timed out may still be running in it.
            self._idle.append(self.instance)


class Sessions:
    """Makes each episode's session from the keys `environment`, `environment_factory` and `tools`."""

    def __init__(self, config: TrainConfig) -> None:
        self._options = config.environment.options if config.environment else {}
        self.toolbox = Toolbox([load_callable(tool, "tools") for tool in config.tools])
        self._trl_style = config.environment_factory is not None
        given = config.environment_factory or (config.environment and config.environment.factory)
        self._routed = isinstance(given, Mapping)
        named = given if isinstance(given, Mapping) else {None: given} if given else {}
        self.factories: dict[str | None, Callable[..., Any]] = {
            name: load_callable(factory, "environment") for name, factory in named.items()
        }
        self._idle: defaultdict[str | None, list[Any]] = defaultdict(list)

    async def open(self, row: Row, prompt_key: str, renderer: Renderer, call: Caller) -> Session:
        if not self.factories:
            if self.toolbox.functions:
                return ToolSession(row, prompt_key, renderer, self.toolbox, None, [])
            return Session(row, prompt_key, renderer)
        name = self.route(row)
        idle = self._idle[name]
        instance = idle.pop() if idle else await call(WHO, self.factories[name], **self._options)
        if not callable(getattr(instance, "reset", None)):
            raise ConfigError(f"environment: {type(instance).__name__} needs a method `reset`.")
        if self._trl_style or not _is_environment(instance):
            row = {key: value for key, value in row.items() if not (self._routed and key == "environment")}
            toolbox = Toolbox([*self.toolbox.functions.values(), *methods_of(instance)])
            return ToolSession(row, prompt_key, renderer, toolbox, instance, idle)
        if self.toolbox.functions:
            raise ConfigError("tools: an environment with `step` runs the calls itself, so it takes no `tools`.")
        return StepSession(row, prompt_key, renderer, instance)

    def route(self, row: Row) -> str | None:
        """Return the name of the row's factory."""
        name = str(cell(row, "environment")) if self._routed else None
        if self._routed and name not in self.factories:
            raise DataError(f"the row's environment {name!r:.80} is none of {', '.join(map(str, self.factories))}")
        return name


def _is_environment(instance: Any) -> bool:
    """Tell ours, with `reset(row)` and `step`, from TRL's, whose `reset` takes the columns as keywords."""
    try:
        inspect.signature(instance.reset).bind({})
    except TypeError:
        return False
    return hasattr(instance, "step")
