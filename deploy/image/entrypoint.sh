# Numba reads its cache only from a folder that it can write to.
cp -RT /opt/ctrserve/kernels "$NUMBA_CACHE_DIR"
exec ctrserve "$@"
