package redact_test

import (
	"fmt"

	"github.com/consulhook/consulhook/internal/redact"
)

func ExampleSecret() {
	secret := redact.NewSecret("9f1b7c52")
	fmt.Printf("%v %q %#v %x\n", secret, secret, secret, secret)
	fmt.Println(secret.Reveal())
	fmt.Println(redact.Text("bad token 9f1b7c52", secret, redact.Secret{}))
	// Output:
	// [redacted] [redacted] [redacted] [redacted]
	// 9f1b7c52
	// bad token [redacted]
}
