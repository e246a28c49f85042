package doctor

import (
	"os/exec"
	"testing"

	"github.com/shoenig/test/must"
)

func TestAWordReachesACommandUnchanged(t *testing.T) {
	for _, text := range []string{"", "plain", "two words", `it's "$HOME"`, "a;b", "a`id`b", "${value.nomad_service}", "a\nb"} {
		printed, err := exec.Command("sh", "-c", "printf '[%s]' "+word(text)).Output()
		must.NoError(t, err)
		must.Eq(t, "["+text+"]", string(printed))
	}
}
