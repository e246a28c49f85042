# Keeps `consulhook reap` running. It needs consulhook on the node, and a
# namespace, two policies and a token: docs/reap.md has the commands for those.
#
# It only reports until you run it with -var apply=true.

# reap's Consul token can make any other token, and whoever may submit a job in
# this namespace can read it. Run nothing else there.
variable "namespace" {
  default = "consulhook"
}

# With `bootstrap --confine-services`, this must begin with the namespace's prefix.
variable "service" {
  default = "consulhook-reap"
}

variable "consulhook" {
  default = "consulhook"
}

# For TLS, begin the address with https://, and give the files' paths on the node.
variable "consul_addr" {
  default = "127.0.0.1:8500"
}

variable "consul_cacert" {
  default = ""
}

variable "consul_client_cert" {
  default = ""
}

variable "consul_client_key" {
  default = ""
}

variable "consul_tls_server_name" {
  default = ""
}

variable "apply" {
  type    = bool
  default = false
}

# True only if no other Nomad cluster uses this Consul.
variable "sole_cluster" {
  type    = bool
  default = false
}

# Each must exist. With none, reap takes nomad-workloads and, if it exists, nomad-workloads-exec.
variable "auth_methods" {
  type    = list(string)
  default = []
}

# This must be longer than the longest shutdown of any job.
variable "grace" {
  default = "2m"
}

variable "watch" {
  default = "5m"
}

# The deployment fails unless a pass succeeds within this time. A pass that
# finds something dead takes longer than var.grace.
variable "healthy_deadline" {
  default = "15m"
}

job "consulhook-reap" {
  namespace = var.namespace

  group "reap" {
    update {
      health_check      = "checks"
      min_healthy_time  = "1s"
      healthy_deadline  = var.healthy_deadline
      progress_deadline = "0"
    }

    network {
      port "metrics" {}
    }

    service {
      name = var.service
      port = "metrics"

      check {
        name     = "a pass has succeeded"
        type     = "http"
        path     = "/ready"
        interval = "2s"
        timeout  = "2s"
      }

      check {
        name      = "the latest pass did not fail"
        type      = "http"
        path      = "/health"
        interval  = "30s"
        timeout   = "5s"
        on_update = "ignore"
      }
    }

    task "reap" {
      driver = "raw_exec"

      config {
        command = var.consulhook
        args = concat([
          "reap", "--apply=${var.apply}", "--sole-cluster=${var.sole_cluster}",
          "--grace", var.grace, "--watch", var.watch,
          "--metrics-addr", "${NOMAD_ADDR_metrics}",
        ], [for method in var.auth_methods : "--auth-method=${method}"])
      }

      # The task's own identity is its NOMAD_TOKEN. Federated regions need a
      # global ACL token in its place.
      identity {
        env = true
      }

      env {
        # This socket needs no certificate, even if Nomad demands one elsewhere.
        NOMAD_ADDR             = "unix://${NOMAD_SECRETS_DIR}/api.sock"
        CONSUL_HTTP_ADDR       = var.consul_addr
        CONSUL_HTTP_TOKEN_FILE = "${NOMAD_SECRETS_DIR}/reap.token"
        CONSUL_CACERT          = var.consul_cacert
        CONSUL_CLIENT_CERT     = var.consul_client_cert
        CONSUL_CLIENT_KEY      = var.consul_client_key
        CONSUL_TLS_SERVER_NAME = var.consul_tls_server_name
      }

      template {
        destination = "secrets/reap.token"
        perms       = "0600"
        data        = "{{ with nomadVar \"nomad/jobs/consulhook-reap\" }}{{ .consul_token }}{{ end }}"
      }

      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}
