# Two tasks that read a Consul key for as long as they run, even if their tokens
# expire or are deleted. The node needs consulhook and consul. Run these first:
#
#   consulhook bootstrap --secret-file FILE --out-dir DIR --jwks-url URL --exec-token-ttl 1h
#   CONSUL_HTTP_TOKEN_FILE=FILE consul kv put default/greeting hello
#
# bootstrap lets a task read the keys under the name of its Nomad namespace.
# See docs/exec.md.

variable "consulhook" {
  default = "consulhook"
}

variable "consul" {
  default = "consul"
}

# For TLS, give an address such as "https://127.0.0.1:8501".
variable "consul_addr" {
  default = "127.0.0.1:8500"
}

# The path of Consul's CA certificate on the node, for TLS.
variable "consul_cacert" {
  default = ""
}

# The paths of a certificate and its key on the node, if Consul demands one.
variable "consul_client_cert" {
  default = ""
}

variable "consul_client_key" {
  default = ""
}

variable "check_every" {
  default = "30s"
}

locals {
  reader = "while true; do \"$0\" kv get \"$NOMAD_NAMESPACE/greeting\"; sleep 2; done"
}

job "greeter" {
  group "readers" {
    # The token is in CONSUL_HTTP_TOKEN, so exec restarts the command for each new token.
    task "from-env" {
      driver = "raw_exec"

      config {
        command = var.consulhook
        args = [
          "exec", "--auth-method", "nomad-workloads-exec", "--check-every", var.check_every,
          "--", "/bin/sh", "-c", local.reader, var.consul,
        ]
      }

      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      env {
        CONSUL_HTTP_ADDR   = var.consul_addr
        CONSUL_CACERT      = var.consul_cacert
        CONSUL_CLIENT_CERT = var.consul_client_cert
        CONSUL_CLIENT_KEY  = var.consul_client_key
      }

      # Time for the command to stop, and then for the token to be revoked.
      kill_timeout = "20s"
      kill_signal  = "SIGTERM"
    }

    # Each run of consul reads CONSUL_HTTP_TOKEN_FILE, so the command is left alone.
    task "from-file" {
      driver = "raw_exec"

      config {
        command = var.consulhook
        args = [
          "exec", "--auth-method", "nomad-workloads-exec", "--check-every", var.check_every,
          "--token-file", "${NOMAD_SECRETS_DIR}/consul.token",
          "--", "/bin/sh", "-c", local.reader, var.consul,
        ]
      }

      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      env {
        CONSUL_HTTP_ADDR   = var.consul_addr
        CONSUL_CACERT      = var.consul_cacert
        CONSUL_CLIENT_CERT = var.consul_client_cert
        CONSUL_CLIENT_KEY  = var.consul_client_key
      }

      kill_timeout = "20s"
      kill_signal  = "SIGTERM"
    }
  }
}
