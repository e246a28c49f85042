# Names that come from a job variable, from meta and from an env block, with a Connect sidecar.
variable "stage" {
  type    = string
  default = "staging"
}

job "orders" {
  meta {
    stage = var.stage
  }

  group "api" {
    network {
      mode = "bridge"
    }

    service {
      name = "${NOMAD_JOB_NAME}-${NOMAD_META_stage}"
      port = "80"

      connect {
        sidecar_service {}
      }
    }

    task "server" {
      driver = "docker"

      config {
        image = "nginx:1.27"
      }
    }
  }

  group "queue" {
    network {
      port "redis" {
        to = 6379
      }
    }

    task "redis" {
      driver = "docker"

      config {
        image = "redis:7"
        ports = ["redis"]
      }

      env {
        SERVICE = "${NOMAD_JOB_NAME}-${NOMAD_GROUP_NAME}"
      }

      service {
        name = "${SERVICE}"
        port = "redis"
      }
    }
  }
}
