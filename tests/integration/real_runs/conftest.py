from driver.conftest import no_worker_outlives_its_run  # noqa: F401
