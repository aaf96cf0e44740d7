"""With Oarlock and setuptools installed: pip install --no-build-isolation ."""

from glob import glob

from setuptools import setup

from oarlock.extension import BuildExtension, CppExtension

setup(
    name="oarlock-opencl",
    version="0.1.0",
    install_requires=["oarlock"],
    ext_modules=[CppExtension("oarlock_opencl", sorted(glob("*.cc")), libraries=["OpenCL"])],
    cmdclass={"build_ext": BuildExtension},
    entry_points={"oarlock.devices": ["opencl = oarlock_opencl"]},
)
