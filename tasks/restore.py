"""Put back any release that was removed or changed."""

from dplib.stages.restore import restore

main = restore
