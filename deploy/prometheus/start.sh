# Prometheus reads no variables, so it gets a copy of this directory with the API key in a file.
set -eu
directory=$(mktemp -d)
cp "$(dirname "$0")"/*.yml "$directory"
printf %s "${CTRSERVE_API_KEY:-}" >"$directory/api-key"
exec prometheus --config.file="$directory/prometheus.yml" "$@"
