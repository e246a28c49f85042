# Runs `consulhook reap` for good. It needs consulhook on the node, and the two
# policies in examples/reap/; docs/reap.md has the commands that set them up.
#
# It only reports until you run it with -var apply=true.

variable "consulhook" {
  default = "consulhook"
}

variable "consul_addr" {
  default = "127.0.0.1:8500"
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

# This must outlast the longest shutdown of any job.
variable "grace" {
  default = "2m"
}

variable "watch" {
  default = "5m"
}

job "consulhook-reap" {
  group "reap" {
    # An outage of Consul or Nomad fails the check, but is no fault of a new version.
    update {
      health_check = "task_states"
    }

    network {
      port "metrics" {}
    }

    service {
      name = "consulhook-reap"
      port = "metrics"

      check {
        type     = "http"
        path     = "/health"
        interval = "30s"
        timeout  = "5s"
      }
    }

    task "reap" {
      driver = "raw_exec"

      config {
        command = var.consulhook
        args = [
          "reap", "--apply=${var.apply}", "--sole-cluster=${var.sole_cluster}",
          "--grace", var.grace, "--watch", var.watch,
          "--metrics-addr", "${NOMAD_ADDR_metrics}",
        ]
      }

      # The task's own identity is its NOMAD_TOKEN. Federated regions need a
      # global ACL token in its place.
      identity {
        env = true
      }

      env {
        NOMAD_ADDR             = "unix://${NOMAD_SECRETS_DIR}/api.sock"
        CONSUL_HTTP_ADDR       = var.consul_addr
        CONSUL_HTTP_TOKEN_FILE = "${NOMAD_SECRETS_DIR}/reap.token"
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
