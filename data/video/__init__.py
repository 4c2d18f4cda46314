"""Videos with object masks: YouTube-VOS, DAVIS, and the object proposals that go with their frames."""
