package taskenv_test

import (
	"fmt"
	"log"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
)

func Example() {
	task := &api.Task{Name: "app", Env: map[string]string{"ROLE": "${NOMAD_GROUP_NAME}-api"}}
	alloc := &api.Allocation{TaskGroup: "web", Job: &api.Job{TaskGroups: []*api.TaskGroup{{Name: new("web"), Tasks: []*api.Task{task}}}}}

	groupEnv, err := taskenv.New(alloc, &api.Node{Datacenter: "ams1"})
	if err != nil {
		log.Fatal(err)
	}
	taskEnv, err := groupEnv.WithTask(task)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(groupEnv.Expand("${ROLE}-${node.datacenter}"))
	fmt.Println(taskEnv.Expand("${ROLE}-${node.datacenter}"))
	// Output:
	// ${ROLE}-ams1 <nil>
	// web-api-ams1 <nil>
}
