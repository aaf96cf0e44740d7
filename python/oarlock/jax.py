"""After this import, a program that `jax.export` saved can call Oarlock's operators.

Oarlock's functions need no import to take JAX's arrays.
"""

from oarlock._libraries.versions import require_version

require_version("jax")

import jax

from oarlock._frameworks import jax_ffi

__all__ = ["DISABLED_CHECKS"]

# For `jax.export.export`, which refuses other libraries' custom calls unless it is given this.
DISABLED_CHECKS = (jax.export.DisabledSafetyCheck.custom_call(jax_ffi.TARGET),)

jax_ffi.register_targets()
