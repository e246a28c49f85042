package run

import "os"

// inUse cannot tell, since Windows has no lock for a folder.
func inUse(*os.File) bool { return false }
