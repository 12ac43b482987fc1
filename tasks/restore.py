"""Put back any release that was removed or changed."""

from dplib.stages.release import restore

main = restore
