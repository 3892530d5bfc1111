"""The planner's answer, for people and for programs."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from rollwright.planner.measuring import MAX_GROUPS, MAX_STEPS
from rollwright.planner.search import Layout, Ranking, Simulated

_CHEAPEST_SHOWN = 3
_ADVICE = {
    "learner": "A faster learner would help most.",
    "samplers": "Faster or more samplers would help most, or shorter contexts.",
    "environments": "Steps wait for their slowest environments. Try a larger `max_lag`, or spares.",
    "long replies": "Steps wait for their longest replies. Try a larger `max_lag`, spares or a lower `max_tokens`.",
}


def text_report(ranking: Ranking) -> str:
    best = ranking.best
    priced = not ranking.question.measured
    lines = ["Simulated. By step time:", "", *_table(ranking.outcomes, best, priced)]
    if priced:
        cheapest = sorted(ranking.outcomes, key=lambda outcome: outcome.cost)[:_CHEAPEST_SHOWN]
        lines += ["", "By cost:", "", *_table(cheapest, best, priced)]
    lines += ["", "* The best: the fastest, or one within 3% of it that has a smaller `max_lag`."]
    lines += [f"Its bottleneck: {best.bottleneck}. {_ADVICE[best.bottleneck]}"]
    if len(best.samplers_busy) > 1:
        for task, shares in best.mapping.items():
            pools = ", ".join(f"{share:.0%} on {_toml_key(pool)}" for pool, share in shares.items())
            lines.append(f"Task {task!r}: {pools or 'not drawn in the simulated steps'}")
    lines += ["", _settings_toml(ranking), "It assumes:"]
    lines += [textwrap.fill(line, 118, initial_indent="- ", subsequent_indent="  ") for line in _assumptions(ranking)]
    return "\n".join(lines)


def json_report(ranking: Ranking) -> str:
    priced = not ranking.question.measured
    by_cost = sorted(range(len(ranking.outcomes)), key=lambda index: ranking.outcomes[index].cost)
    report = {
        "plans": [_describe(outcome, priced) for outcome in ranking.outcomes],
        "best": ranking.outcomes.index(ranking.best),
        "by_cost": by_cost if priced else None,
        "settings": _settings_toml(ranking),
        "assumptions": _assumptions(ranking),
    }
    return json.dumps(report, indent=2)


def _settings_toml(ranking: Ranking) -> str:
    """For the config file of `train`."""
    candidate = ranking.best.candidate
    layout = candidate.layout
    hardware = ranking.question.file.hardware
    lines = [f"max_lag = {candidate.max_lag}"]
    if not layout:
        return lines[0] + "\n"
    on_ray = len(layout.gpus) > 1 or layout.gpus[layout.learner] > hardware[layout.learner].per_node

    def pool(name: str, kind: str, *keys: str) -> list[str]:
        labels = [f'labels = {{ "ray.io/accelerator-type" = {_toml_string(kind)} }}'] if on_ray else []
        return ["", f"[pools.{_toml_key(name)}]", *keys, *labels]

    if on_ray:
        lines.append('runtime = "ray"')
    lines += pool("learner", layout.learner, 'kind = "learner"', f"replicas = {layout.ranks}")
    for kind, replicas, gpus in layout.samplers:
        keys = ['kind = "sampler"', 'backend = "vllm"', f"replicas = {replicas}", f"gpus = {gpus}"]
        if layout.takes_turns:
            keys.append("takes_turns = true")
        lines += pool(f"sampler-{kind}", kind, *keys)
    if layout.pins:
        lines.append("")
    lines += [f"# In task {task!r}: pool = {_toml_string(f'sampler-{kind}')}" for task, kind in layout.pins.items()]
    return "\n".join(lines) + "\n"


def _describe(outcome: Simulated, priced: bool) -> dict[str, Any]:
    layout = outcome.candidate.layout
    return {
        "step_seconds": outcome.seconds,
        "step_cost": outcome.cost if priced else None,
        "max_lag": outcome.candidate.max_lag,
        "learner": layout and {"kind": layout.learner, "ranks": layout.ranks},
        "samplers": layout and [samplers._asdict() for samplers in layout.samplers],
        "takes_turns": outcome.candidate.cluster.devices != "apart",
        "pinned": bool(layout and layout.pins),
        "mapping": outcome.mapping,
        "learner_busy": outcome.learner_busy,
        "samplers_busy": outcome.samplers_busy,
        "bottleneck": outcome.bottleneck,
    }


def _table(outcomes: Sequence[Simulated], best: Simulated, priced: bool) -> list[str]:
    rows = [["", "Step, s", "max_lag", "Learner busy", "Bottleneck"]]
    if priced:
        rows[0] += ["Cost", "Learner", "Samplers (replicas x GPUs)", "Mapping"]
    for outcome in outcomes:
        seconds = f"{outcome.seconds:.0f}" if outcome.seconds >= 100 else f"{outcome.seconds:#.3g}"
        mark = "*" if outcome is best else ""
        row = [mark, seconds, str(outcome.candidate.max_lag), f"{outcome.learner_busy:.0%}", outcome.bottleneck]
        if layout := outcome.candidate.layout:
            row += [f"{outcome.cost:.4g}", *_cells(layout)]
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(layout: Layout) -> list[str]:
    samplers = " + ".join(f"{replicas} x {gpus} {_toml_key(kind)}" for kind, replicas, gpus in layout.samplers)
    if layout.takes_turns:
        samplers += ", in turns"
    mapping = "automatic" if len(layout.samplers) > 1 else "-"
    return [f"{layout.ranks} {_toml_key(layout.learner)}", samplers, "pinned" if layout.pins else mapping]


def _assumptions(ranking: Ranking) -> list[str]:
    question = ranking.question
    lines = []
    if question.measured:
        lines.append(
            f"One device samples and learns at the speeds of the run's last {MAX_STEPS} steps or fewer. They hold "
            "for contexts about as long as that run's, on a machine that is as busy."
        )
    else:
        reached = "; ".join(
            f"{_toml_key(kind)} {gpu.flops_efficiency:.0%} and {gpu.bandwidth_efficiency:.0%}"
            for kind, gpu in question.file.hardware.items()
        )
        lines += [
            f"A roofline, never checked on a GPU. The shares of FLOP/s and of bandwidth that are reached: {reached}.",
            "Full fine-tuning in 16 bits, with fp32 sharded state and activations computed again. The learner "
            "publishes, and each sampler pulls, a full copy of the weights. Only the GPUs in use are paid for.",
            f"Of {ranking.estimated} candidates, a closed-form estimate chose these {len(ranking.outcomes)} to be "
            "simulated. It may have missed a better one.",
        ]
    if question.not_modelled:
        keys = ", ".join(f"`{key}`" for key in question.not_modelled)
        lines.append(f"The run set {keys}, which the planner does not model, so its step times may be far off.")
    source = f"as in each task's last {MAX_GROUPS} groups or fewer" if question.run else "as given"
    return [
        *lines,
        f"Episodes stay {source}, and each length and wait is drawn independently.",
        "Every group is trained on once, in one update a step, and a flat group costs the learner nothing.",
        "An image costs only what its tokens do.",
        "Environments and rewards never queue, no worker fails, and evaluations and checkpoints take no time.",
        "A step teaches as much at every `max_lag`. In fact staler data may need more steps.",
    ]


def _toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_string(name)


def _toml_string(text: str) -> str:
    plain = (char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08X}" for char in text)
    return f'"{"".join(plain)}"'
