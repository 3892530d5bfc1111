from rollwright.monitor.diagnosis import Diagnosis


def diagnose(steps, settings):
    diagnosis = Diagnosis(settings)
    for metrics in steps:
        diagnosis.add(metrics)
    return diagnosis.findings()
