package bootstrap

// tryLock does nothing, as Windows cannot lock a folder.
func tryLock(string) (unlock func(), free bool) { return func() {}, true }
