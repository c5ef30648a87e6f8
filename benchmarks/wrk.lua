-- Posts the bodies of a file in turn, and prints one line of JSON.
-- In the file, each body follows a line that gives its length.

local requests, sent, threads = {}, 0, {}
refused = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for length in file:lines() do
    table.insert(requests, wrk.format("POST", nil, nil, file:read(tonumber(length))))
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function response(status)
  if status < 200 or status > 299 then refused = refused + 1 end
end

function done(summary, latency)
  local errors = summary.errors
  local failures = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do failures = failures + thread:get("refused") end
  print(string.format(
    '{"rate": %f, "p50_ms": %f, "p99_ms": %f, "failures": %d}',
    summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, failures
  ))
end
