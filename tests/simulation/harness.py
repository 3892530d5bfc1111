"""Runs the real loop and journal through crashes and resumes, and has every part of the run checked."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from rollwright.config.settings import Settings
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import read_history
from rollwright.types.errors import RunError
from rollwright.types.life import EarlyEnd
from simulation import journal_checks, life_checks, steering_checks, witnesses
from simulation.faults import Crash, Dice, FaultyRuntime, Happening, MemoryFrames
from simulation.ledger import Ledger
from simulation.scenario import Scenario, change_settings, draw_scenario, with_steering
from simulation.virtual import Disk

_MAX_LIVES = 30


@dataclass
class Life:
    """One start of the driver."""

    settings: Settings
    before: Ledger
    after: Ledger | None = None
    log: list[Happening] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ending: str | RunError = "crashed"
    power_cut: bool = False
    early: EarlyEnd | None = None
    called: list[tuple[str, int]] = field(default_factory=list)

    def note(self, text):
        self.notes.append(text)

    def status(self, _):
        pass

    step = evaluation = observation = status


class Simulation:
    def __init__(self, scenario: Scenario, rng: Random, workload=None):
        self.scenario, self.lives, self.disk = scenario, [], Disk()
        self._rng, self._workload, self._dice = rng, workload, Dice(rng, scenario.rates)
        self.frames = MemoryFrames(self._dice)
        self.counts: Counter[str] = self._dice.counts

    @classmethod
    def of_seed(cls, seed: int) -> "Simulation":
        rng = Random(seed)
        scenario = draw_scenario(rng, saves_in_background=seed % 2 == 0, limited=seed % 5 > 1)
        return cls(with_steering(scenario, rng) if seed % 7 in (3, 4) else scenario, rng)

    @property
    def unchanged(self) -> bool:
        return all(life.settings == self.lives[0].settings for life in self.lives)

    def run(self) -> "Simulation":
        """To the end, as a user would who starts the same command again, mends what broke and at times changes more."""
        while len(self.lives) < _MAX_LIVES:
            life = self.live()
            if life.ending == "finished":
                if self.counts["changed settings"] or not self._maybe_change_settings():
                    return self
                continue
            if isinstance(life.ending, RunError):
                self.counts["hopeless task"] += 1
                self.scenario = replace(self.scenario, broken=None)
            if life.ending == "crashed" and self._dice.strikes("power cut"):
                life.power_cut = True
                self.frames.cut_power()
            self._maybe_change_settings()
        raise AssertionError("the run never ends")

    def live(self, runtime_class=FaultyRuntime, checked=True) -> Life:
        scenario, resume_state = self.scenario, read_history(self.frames.read()).resume_state
        self.lives.append(life := Life(scenario.settings, Ledger(self.frames.entries)))
        runtime = runtime_class(
            scenario, self._dice, self.frames, self.disk, resume_state.position.step, self._workload
        )
        life.log, journal = runtime.log, JournalWriter(self.frames, runtime.now)
        resume_state.kept = self.disk.best[0] if self.disk.best else None

        def enough(event, metrics):
            life.called.append((event, metrics["step"]))
            return event == scenario.enough[0] and metrics["step"] >= scenario.enough[1]

        callbacks = {"enough": enough} if scenario.enough else {}
        try:
            ports = (runtime, journal, life)
            loop = TrainingLoop(scenario.settings, scenario.data, *ports, resume_state, callbacks=callbacks)
            life.ending = "finished" if loop.run() else "stopped"
            life.early = loop.life.end
        except Crash:
            pass
        except RunError as error:
            life.ending = error
        runtime.record("end")
        life.after = Ledger(self.frames.entries)
        for check in journal_checks.ALL + life_checks.ALL + witnesses.ALL + steering_checks.ALL if checked else ():
            check(self, life)
        runtime.maybe_lose_checkpoint()
        return life

    def trace(self) -> str:
        lines = [str(self.scenario.machines), f"broken: {self.scenario.broken}"]
        for life in self.lives:
            lines.append(f"START {life.settings.model_dump(exclude_unset=True, exclude={'tasks'})}")
            entries, shown = life.after.entries if life.after else self.frames.entries, len(life.before.entries)
            for time, written, kind, what in life.log:
                lines += [f"{'':9} journal {kind.name} {entry}" for kind, entry in entries[shown:written]]
                lines.append(f"{time:9.3f} {kind} {'' if what is None else what}")
                shown = written
            lines.append(f"END {life.ending}{', with a power cut' * life.power_cut}")
        return re.sub(r" at 0x\w+", "", "\n".join(lines))

    def _maybe_change_settings(self) -> bool:
        if changed := self._dice.strikes("changed settings"):
            decided = read_history(self.frames.read()).decided_steps
            settings = change_settings(self._rng, self.scenario.settings, self.scenario.data, decided)
            self.scenario = replace(self.scenario, settings=settings)
        return changed
