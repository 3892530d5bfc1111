"""The learner's workers and the driver's side of them. Without pools, the one model worker also samples."""
