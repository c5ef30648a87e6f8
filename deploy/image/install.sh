# Add ctrserve, with its kernels compiled, to an environment that has a lock file's packages.
set -eu

pip install --no-deps /dist/ctrserve-*.whl
NUMBA_CACHE_DIR=/opt/ctrserve/kernels python /dist/compile_kernels.py
chmod -R a+rX /opt/ctrserve/kernels
install --mode 644 /dist/entrypoint.sh /dist/healthcheck.py /opt/ctrserve
pip uninstall --yes pip
