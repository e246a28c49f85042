package consultoken

// Explanation tells an operator what a [Cause] means and what to do about it.
// Each field is a clause in lower case, with no full stop.
type Explanation struct {
	Why string
	Fix string
}

// String formats the explanation as the tail of an error message.
func (e Explanation) String() string { return "likely cause: " + e.Why + "; to fix it, " + e.Fix }

// Explain returns the explanation that errors and diagnoses share.
func (c Cause) Explain() Explanation { return explanations[c] }

var explanations = map[Cause]Explanation{
	CauseUnreachable: {
		"Consul cannot be reached",
		"check that its agent runs, and that the address (CONSUL_HTTP_ADDR) is its HTTP port",
	},
	CauseTimeout: {
		"Consul did not answer in time",
		"check its load, and any firewall or proxy on the way",
	},
	CauseTLS: {
		"the TLS settings do not fit Consul's",
		"check the address's scheme, the CA (CONSUL_CACERT) and the client certificate (CONSUL_CLIENT_CERT, CONSUL_CLIENT_KEY)",
	},
	CauseNoLeader: {
		"Consul has no leader",
		"check that a majority of its servers run and reach one another, with `consul members`",
	},
	CauseRateLimited: {
		"Consul is limiting requests",
		"lower the load, or raise the limits block in its configuration",
	},
	CauseServerError: {
		"Consul, or a proxy in front of it, failed",
		"read the logs of the agent and of the servers",
	},
	CauseRejected: {
		"the answer is not one that Consul is known to give",
		"check that the address is Consul's, and that no proxy answers in its place",
	},
	CauseACLsDisabled: {
		"Consul's ACLs are off",
		"set acl.enabled = true on every Consul agent, then run `consulhook bootstrap --secret-file FILE --out-dir DIR`",
	},
	CauseNotBootstrapped: {
		"Consul's ACLs were never bootstrapped",
		"run `consulhook bootstrap --secret-file FILE --out-dir DIR`",
	},
	CauseEnterpriseOnly: {
		"this Consul has no namespaces or admin partitions",
		"unset CONSUL_NAMESPACE and CONSUL_PARTITION, even where they say \"default\"",
	},
	CauseTokenNotFound: {
		"Consul does not know the token (it was deleted, has expired, is another cluster's, or is an accessor ID in place of the secret)",
		"use the SecretID that `consul acl token read` or `consul acl token create` prints",
	},
	CausePermissionDenied: {
		"the token lacks a permission",
		"add the permission to one of its policies",
	},
	CauseUnknownService: {
		"the agent does not hold that service or check",
		"ask the agent that it was registered with",
	},
	CauseNotReplicated: {
		"the new token has not reached the Consul server that answers reads",
		"look for a lagging server with `consul operator raft list-peers`",
	},
	CauseNoReplication: {
		"this is a secondary datacenter without token replication, where no auth method works",
		"set acl.enable_token_replication = true and a replication token on this datacenter's servers",
	},
	CauseAuthMethodMissing: {
		"the auth method does not exist",
		"create it with `consulhook bootstrap --jwks-url URL --secret-file FILE --out-dir DIR`, or correct service_auth_method and task_auth_method in Nomad's consul block",
	},
	CauseNoBinding: {
		"no binding rule matches the identity, or the role that it binds does not exist",
		"run `consulhook doctor JOBFILE` to see which, then add the rule or the role",
	},
	CauseBindName: {
		"a binding rule gives a name that Consul cannot bind",
		"use only letters, digits, \"-\" and \"_\" in it, with a letter or digit at each end",
	},
	CauseJWKSUnreachable: {
		"Consul cannot fetch Nomad's public keys",
		"check that Consul's servers reach the auth method's JWKSURL, and trust its certificate (JWKSCACert)",
	},
	CauseJWTExpired: {
		"Consul finds the JWT expired",
		"give the identity a ttl, and check the clocks of Nomad's and Consul's servers",
	},
	CauseJWTNotYetValid: {
		"Consul finds the JWT not valid yet",
		"check the clocks of Nomad's and Consul's servers",
	},
	CauseJWTSignature: {
		"the auth method does not trust the key that signed the JWT",
		"point its JWKSURL at this Nomad cluster's /.well-known/jwks.json",
	},
	CauseJWTAudience: {
		"the identity's audience is not among the auth method's",
		"make the identity's aud and the auth method's BoundAudiences agree, usually on \"consul.io\"",
	},
	CauseJWTClaims: {
		"a claim of the JWT is not what the auth method demands",
		"compare the auth method's BoundIssuer with Nomad's oidc_issuer",
	},
	CauseJWTMalformed: {
		"what was sent is not a JWT",
		"check where the identity is read from",
	},
	CauseSigningRefused: {
		"Nomad refused to sign the workload's identity",
		"check that the allocation's job still has the identity, and that the node's secret is this node's",
	},
	CauseSigningFailed: {
		"Nomad did not sign the workload's identity",
		"check that this node reaches Nomad's servers, and that they have a leader",
	},
	CauseUnknownCluster: {
		"this node's settings have no Consul cluster of that name",
		"add the cluster to them, or correct the job's consul block",
	},
	CauseLedger: {
		"the token ledger cannot be written",
		"free some space on its disk",
	},
	CausePublish: {
		"the tokens could not be handed over",
		"check the folder that they are written to",
	},
}
