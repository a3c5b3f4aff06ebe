import json
import math
import re
from html.parser import HTMLParser

import numpy
import pytest

from keelrl import KeelError
from keelrl_train.report.command import report
from keelrl_train.report.runs import load_runs
from keelrl_train.run.journal import Journal

HOSTILE = '</pre><script>alert(1)</script><img src="x" onerror=alert(1)> {{ 7 * 7 }} &amp;'
COLOURS = {"#2f7de1": "run0", "#e8710a": "run1"}


def write_run(folder, steps, samples=(), config=None):
    folder.mkdir(parents=True)
    journal = Journal(folder)
    for step, metrics in steps.items():
        journal.write(step, metrics, [sample for sample in samples if sample["step"] == step])
    if config:
        record = {"format": "keelrl-run", "version": 1, "config": config, "identity": {}, "finished_step": None}
        (folder / "run.json").write_text(json.dumps(record))
    return folder


class Page(HTMLParser):
    """A page's elements, and its text as a browser would show it."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.source = [], "", path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def chart(self, title):
        return re.search(rf'aria-label="{title} by step">(.*?)</svg>', self.source, re.DOTALL)[1]


def plotted(chart):
    """Read each line's steps and values back from its pixels and the axes' labels, as a person would."""

    def scale(pattern):
        ticks = re.findall(pattern, chart, re.DOTALL)
        pixels, labels = zip(
            *((float(pixel), float(label.replace("\u2212", "-"))) for pixel, label in ticks), strict=True
        )
        return numpy.poly1d(numpy.polyfit(pixels, labels, 1))

    step = scale(r'id="xtick.*?<text[^>]*? x="([\d.]+)"[^>]*>([^<]+)<')
    value = scale(r'id="ytick.*?<path d="M [\d.]+ ([\d.]+).*?<text[^>]*>([^<]+)<')
    lines = {}
    for points, style in re.findall(r'<path d="([^"]+)" clip-path="[^"]+" style="([^"]+)"', chart):
        if (colour := re.search(r"#\w+", style)[0]) in COLOURS:
            kind = " held-out" if "dash" in style else " raw" if "opacity" in style else ""
            lines[COLOURS[colour] + kind] = {
                round(step(float(x)), 2): value(float(y)) for x, y in re.findall(r"(\S+) ([\d.]+) *\n", points)
            }
    return lines


def test_runs_are_overlaid_with_their_values_and_the_settings_that_differ(tmp_path):
    steps = {0: {"eval_reward": 0.1}, 1: {"reward": 0.2, "loss": math.nan}, 2: {"reward": 0.6, "eval_reward": 0.7}}
    first = write_run(tmp_path / "a/run", steps, config={"seed": 1, "policy": {"optimizer": {"lr": 1e-5}}})
    second = write_run(tmp_path / "b/run", {1: {"reward": -0.3}, 4: {"reward": 0.9}}, config={"seed": 1})
    report([first, second / "metrics.jsonl", first], tmp_path / "new/page.html")
    page = Page(tmp_path / "new/page.html")
    assert plotted(page.chart("Reward")) == {
        "run0": pytest.approx({1: 0.2, 2: 0.6}, abs=0.002),
        "run1": pytest.approx({1: -0.3, 4: 0.9}, abs=0.002),
        "run0 held-out": pytest.approx({0: 0.1, 2: 0.7}, abs=0.002),
    }
    for expected in ("a/run", "b/run", "0.1 → 0.7", "policy.optimizer.lr"):
        assert expected in page.text
    assert "seed" not in page.text
    assert "Loss" not in page.text


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    lines = (json.dumps({"step": step, "loss": 50.0 if step == 12_345 else 1.0}) + "\n" for step in range(20_000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    report([tmp_path])
    page = Page(tmp_path / "report.html")
    lines = plotted(page.chart("Loss"))
    assert max(lines["run0 raw"].values()) == pytest.approx(50, abs=0.1)
    assert max(lines["run0"].values()) < 1.1
    assert len(page.source) < 30_000


@pytest.mark.parametrize(
    ("step_seconds", "other", "overlap"), [(5.0, "other 1.00 s", False), (3.0, "other 0.00 s", True)]
)
def test_time_is_split_into_phases(tmp_path, step_seconds, other, overlap):
    metrics = {"step_seconds": step_seconds, "seconds/generate": 3.0, "seconds/train": 1.0}
    report([write_run(tmp_path / "run", {1: metrics, 2: metrics})])
    page = Page(tmp_path / "run/report.html")
    layers = re.findall(r'<path (?:id="\w+" )?d="([^"]+)z', page.chart("Seconds"))[-3:]
    generate, train, _ = (numpy.ptp([float(y) for y in re.findall(r"(\S+) *\n", layer)]) for layer in layers)
    assert generate == pytest.approx(3 * train, rel=0.01)
    assert all(label in page.text for label in ("generate 3.00 s", "train 1.00 s", other))
    assert ("phases overlap" in page.text) == overlap


def test_best_and_worst_are_of_different_prompts_and_the_latest_among_equals(tmp_path):
    rows = [(1, "a", 1.0), (2, "a", 1.0), (1, "b", 0.5), (1, "c", 0.0), (2, "d", 0.0), (2, "e", None)]
    samples = [{"step": step, "prompt": prompt, "completion": "", "reward": reward} for step, prompt, reward in rows]
    (run,) = load_runs([write_run(tmp_path / "run", {1: {"loss": 1}, 2: {"loss": 1}}, samples)])
    assert [(sample.prompt, sample.step) for sample in run.best] == [("a", 2), ("b", 1)]
    assert [sample.prompt for sample in run.worst] == ["d", "c", "b"]


def test_a_sample_shows_its_details_and_held_out_ones_are_apart(tmp_path):
    details = {"group": 3, "advantage": -1.5, "answer": HOSTILE, "rewards": {"exact": 0.25, HOSTILE: 2}}
    samples = [{"step": 1, "prompt": "p", "completion": "trained", "reward": 0.5, **details}]
    samples += [{"step": n, "prompt": "q", "completion": f"try {n}", "reward": 9, "held_out": True} for n in range(3)]
    folder = write_run(tmp_path / "run", {step: {"loss": 1} for step in range(3)}, samples)
    report([folder])
    training, _, held_out = Page(folder / "report.html").text.partition("Held-out completions")
    for expected in ("group 3", "advantage -1.5", f"answer: {HOSTILE}", "exact 0.25", f"{HOSTILE} 2"):
        assert expected in training
    assert ["try 0" in training, *(f"try {n}" in held_out for n in range(3))] == [False, True, False, True]


def test_text_stays_text_and_the_page_needs_nothing_else(tmp_path, capsys):
    chat = [{"role": "user", "content": HOSTILE}]
    samples = [{"step": 1, "prompt": chat, "completion": f"\x1b[2J\u202e\ud83d{'x' * 9000}{HOSTILE}", "reward": 1}]
    steps = {1: {HOSTILE: 1.0, f"seconds/{HOSTILE}": 1.0, "step_seconds": 2.0}}
    folder = write_run(tmp_path / "<script>\x1b[31m", steps, samples, {"algorithm": HOSTILE})
    report([folder])
    page = Page(folder / "report.html")
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "iframe", "a"}
    assert not {name for _, attributes in page.elements for name in attributes} & {"src", "href", "onerror"}
    assert not re.search(r"url\([^#]|href=.[^#]|@import|https?:", page.source)
    assert f"user: {HOSTILE}" in page.text
    assert r"\x1b[2J\u202e\ud83dxx" in page.text
    assert f"characters left out]\n{'x' * (2000 - len(HOSTILE))}{HOSTILE}" in page.text
    assert r"<script>\x1b[31m" in capsys.readouterr().out


def test_a_run_that_is_still_writing_is_read_up_to_its_last_whole_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n\n{"step": 2, "loss": 1e999}\n{"step": 3, "lo')
    report([tmp_path])
    assert load_runs([tmp_path])[0].curves == {"loss": {1: 2.0}}


@pytest.mark.parametrize(
    ("content", "folder", "output", "message"),
    [
        ('{"step": 1, "loss": 1}\nnonsense\n', "run", None, "metrics.jsonl:2: this line is not"),
        ('{"loss": 1}\n', "run", None, "metrics.jsonl:1: this line is not"),
        ("", "run", None, "no finished step yet"),
        ("", ".", None, "is not a run.*These are: .*run"),
        ('{"step": 1, "loss": 1}\n', "run", "run/metrics.jsonl", "must name an .html file"),
        ('{"step": 1, "loss": 1}\n', "run", "run/metrics.jsonl/page.html", "Cannot write"),
    ],
)
def test_bad_input_is_refused(tmp_path, content, folder, output, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text(content)
    with pytest.raises(KeelError, match=message):
        report([tmp_path / folder], output and tmp_path / output)
    assert (tmp_path / "run/metrics.jsonl").read_text() == content


@pytest.mark.parametrize("values", [[0.0], [1e-60, 1e-60], [-9e99, 9e99], [1.0, 1 + 1e-15]])
def test_any_values_can_be_drawn(tmp_path, values):
    report([write_run(tmp_path / "run", {step: {"loss": value} for step, value in enumerate(values)})])
    assert "#2f7de1" in Page(tmp_path / "run/report.html").chart("Loss")


def test_an_episode_is_shown_turn_by_turn(tmp_path):
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": HOSTILE[:12], "limit": 2}}}
    conversation = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "name": "search", "content": HOSTILE},
        {"role": "assistant", "content": "Tromso"},
    ]
    episode = {"conversation": conversation, "turn_rewards": [-0.25, 1], "rewards": {"environment": 0.75, "exact": 1}}
    samples = [
        {"step": 1, "reward": 1.75, "prompt": "a", **episode},
        {"step": 1, "reward": 0.5, "prompt": "b", "conversation": [*conversation * 20, 7], "turn_rewards": ["x"]},
        {"step": 1, "reward": 0, "prompt": "a failed one", "error": "KeyError"},
    ]
    report([write_run(tmp_path / "run", {1: {"reward": 1}}, samples)], None)
    page = Page(tmp_path / "run" / "report.html")
    text = "".join(page.text.split())
    turns = 'user Where? assistant Look it up. search(query="</pre><scrip", limit=2) reward -0.25 tool search'
    assert f"environment 0.75 exact 1 step 1 {turns} {HOSTILE} assistant Tromso reward 1".replace(" ", "") in text
    assert "20 messages left out" in page.text
    assert "a failed one" not in page.text
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
