from rollwright.monitor.diagnosis import Diagnosis
from rollwright.store.entries import Kind, read_entries
from rollwright.store.manifest import read_manifest


def diagnose(steps, settings):
    diagnosis = Diagnosis(settings)
    for metrics in steps:
        diagnosis.read(Kind.STEP, {"metrics": metrics})
    return diagnosis.findings()


def diagnose_run(folder):
    diagnosis = Diagnosis(read_manifest(folder)["settings"])
    for kind, entry in read_entries(folder / "journal", *Diagnosis.kinds):
        diagnosis.read(kind, entry)
    return diagnosis
