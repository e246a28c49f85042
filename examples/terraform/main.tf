# Runs `consulhook bootstrap` on every apply, with no provider. Consul and Nomad
# are found through the CONSUL_* and NOMAD_* variables of the process, and the
# secrets go straight to files, so the state holds none.

terraform {
  required_version = ">= 1.5"
}

variable "secret_file" {
  description = "Where the management secret is kept. It must outlive this run."
  type        = string
  default     = "consul.secret"
}

variable "recipients" {
  description = "age or SSH public keys to which the secret file is encrypted."
  type        = list(string)
  default     = []
}

variable "identity_file" {
  description = "The file with a recipient's private key, which later applies need."
  type        = string
  default     = ""
}

variable "out_dir" {
  description = "Where the token files and Nomad's settings go."
  type        = string
  default     = "out"
}

variable "consul_agents" {
  description = "The node names of the Consul agents that get a token."
  type        = list(string)
  default     = []
}

variable "jwks_url" {
  description = "Nomad's /.well-known/jwks.json. Leave it empty until Nomad runs."
  type        = string
  default     = ""
}

variable "jwks_ca_file" {
  description = "The file with the CA of jwks_url."
  type        = string
  default     = ""
}

variable "copy_keys" {
  description = "Store the keys of the Nomad at NOMAD_ADDR in Consul, in place of a jwks_url."
  type        = bool
  default     = false
}

variable "auth_method" {
  description = "The auth method's name. Each Nomad that shares this Consul needs its own."
  type        = string
  default     = "nomad-workloads"
}

variable "nomad_namespaces" {
  description = "The namespaces that get a role. With none, Nomad is asked for its list."
  type        = list(string)
  default     = []
}

locals {
  arguments = concat(
    ["--secret-file=${var.secret_file}", "--identity=${var.identity_file}", "--out-dir=${var.out_dir}"],
    formatlist("--recipient=%s", var.recipients),
    formatlist("--agent=%s", var.consul_agents),
    ["--auth-method=${var.auth_method}", "--copy-keys=${var.copy_keys}"],
    var.jwks_url == "" ? [] : ["--jwks-url=${var.jwks_url}", "--jwks-ca-file=${var.jwks_ca_file}"],
    var.jwks_url != "" || var.copy_keys ? formatlist("--nomad-namespace=%s", var.nomad_namespaces) : [],
  )
}

resource "terraform_data" "consul_acls" {
  # Running on every apply repairs drift. Without drift, it writes nothing.
  triggers_replace = plantimestamp()
  input            = abspath(var.out_dir)

  provisioner "local-exec" {
    # As the interpreter, the program gets its arguments with no shell between.
    # The command is the last of them.
    interpreter = concat(["consulhook", "bootstrap"], local.arguments)
    command     = "--wait=5m"
  }
}

# Hand these files on by their paths. Reading one with file() would put its
# secret in the state.
output "out_dir" {
  value = terraform_data.consul_acls.output
}
