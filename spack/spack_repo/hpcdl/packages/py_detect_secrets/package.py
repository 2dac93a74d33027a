# flake8: noqa: F403, F405
from spack_repo.builtin.build_systems.python import PythonPackage

from spack.package import *


class PyDetectSecrets(PythonPackage):
    """Recognizes API keys in text. hpcdl needs it, and Spack's builtin repository lacks it."""

    pypi = "detect-secrets/detect_secrets-1.5.0.tar.gz"

    license("Apache-2.0")

    version("1.5.0", sha256="6bb46dcc553c10df51475641bb30fd69d25645cc12339e46c824c1e0c388898a")

    depends_on("py-setuptools", type="build")
    depends_on("py-pyyaml", type=("build", "run"))
    depends_on("py-requests", type=("build", "run"))
