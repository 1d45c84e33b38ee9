import os
import tempfile

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Workers and the programs that tests start share one cache of kernels, which is not the user's.
_KERNELS = tempfile.TemporaryDirectory(prefix="stepforge-tests-")
os.environ.setdefault("STEPFORGE_CACHE_DIR", _KERNELS.name)
