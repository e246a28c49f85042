# Managed by consulhook bootstrap, which undoes edits while this line is here.
#
# Load it on Nomad's servers and clients. It holds no secret: give each agent
# nomad-server.token or nomad-client.token in CONSUL_HTTP_TOKEN.

consul {
  service_auth_method = "nomad-workloads"
  task_auth_method    = "nomad-workloads"

  service_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }

  task_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }
}
