"""A `verifiers` environment, for its own venv. As a script it plays one episode: two_guesses.py eval|train URL MODEL.

The harnesses that ship with it download their tools, so this one runs in the process. Every default that names a
hosted service is replaced: the client's URL and key, the runtime, and the interception server.
"""

import asyncio
import json
import sys

import openai
import verifiers.v1 as vf

__all__ = ["TwoGuesses", "TwoTurns"]


class SayYes(vf.Task[vf.TaskData]):
    @vf.reward
    async def said_yes(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == "y")


class TwoGuesses(vf.Taskset[SayYes, vf.TasksetConfig]):
    def load(self):
        yield SayYes(vf.TaskData(prompt="Yes or no?"))


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret, max_retries=0) as client:
            for _ in range(2):
                response = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages.append({"role": "assistant", "content": response.choices[0].message.content})
                messages.append({"role": "user", "content": "Sure?"})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def play(kind, base_url, model):
    client = {"eval": vf.EvalClientConfig, "train": vf.TrainClientConfig}[kind]
    agent = {"harness": {"id": "two_guesses"}, "runtime": {"type": "subprocess"}}
    keys = {"taskset": {"id": "two_guesses"}, "agent": agent, "interception": {"type": "server"}}
    environment = vf.load_environment(vf.resolve_env_config(keys))
    context = vf.ModelContext(model, client(base_url=base_url, api_key_var="EPISODE_KEY"))
    async with environment.serving():
        episode = await environment.run_episode(next(iter(environment.taskset)), context)
    assert episode.ok, (episode.errors, [trace.errors for trace in episode.traces])
    (trace,) = episode.traces
    print(json.dumps({"reward": trace.reward, "turns": trace.num_turns, "reply": trace.last_reply}))


if __name__ == "__main__":
    asyncio.run(play(*sys.argv[1:]))
