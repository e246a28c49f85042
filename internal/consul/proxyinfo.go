package consul

// ProxyInfoPath is where `consulhook proxy` answers a GET with its [ProxyInfo].
// The request needs no token. Consul itself answers 404.
const ProxyInfoPath = "/consulhook/proxy"

// ProxyInfo is what a proxy says about itself.
type ProxyInfo struct {
	// BudgetSeconds is how long the proxy may hold a login while it retries.
	// The timeout in Nomad's consul block must be longer.
	BudgetSeconds float64 `json:"budget_seconds"`
	// Version is the proxy's version of consulhook.
	Version string `json:"version"`
	// Problems is the list behind the proxy's /health. It is empty while the
	// proxy can do its job.
	Problems []string `json:"problems"`
	// GRPCAddress is where the proxy passes on gRPC, or empty if it does not.
	GRPCAddress string `json:"grpc_address,omitempty"`
	// SwapsDeleted is true if the secret of a deleted token still works through the proxy.
	SwapsDeleted bool `json:"swaps_deleted,omitempty"`
}
