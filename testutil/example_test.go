package testutil_test

import (
	"fmt"

	"github.com/consulhook/consulhook/testutil"
)

// In a test, [testutil.Alloc] makes an allocation of such a group.
func ExampleGroup() {
	group := testutil.Group(testutil.Services("${NOMAD_GROUP_NAME}"), testutil.Task("app", "${NOMAD_TASK_NAME}"))
	fmt.Println(*group.Name, group.Services[0].Name)
	fmt.Println(group.Tasks[0].Name, group.Tasks[0].Services[0].Name)
	// Output:
	// web ${NOMAD_GROUP_NAME}
	// app ${NOMAD_TASK_NAME}
}
