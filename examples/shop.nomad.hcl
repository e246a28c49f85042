# A group service named after its group, and a task service named after its task.
job "shop" {
  group "web" {
    network {
      mode = "bridge"

      port "http" {
        to = 80
      }

      port "metrics" {
        to = 9113
      }
    }

    service {
      name = "${NOMAD_GROUP_NAME}"
      port = "http"
    }

    task "nginx" {
      driver = "docker"

      config {
        image = "nginx:1.27"
        ports = ["http"]
      }
    }

    task "exporter" {
      driver = "docker"

      config {
        image = "nginx/nginx-prometheus-exporter:1.4"
        ports = ["metrics"]
      }

      # The task gets a Consul token of its own.
      consul {}

      service {
        name = "${NOMAD_TASK_NAME}"
        port = "metrics"
      }
    }
  }
}
