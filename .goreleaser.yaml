# Run through `make dist`, which sets VERSION and MAINTAINER, and fills .tools/manual.
# It needs no tag and no remote, and publishes nothing.
version: 2
project_name: consulhook

snapshot:
  version_template: "{{ .Env.VERSION }}"

builds:
  - main: ./cmd/consulhook
    env: [CGO_ENABLED=0]
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version={{ .Version }}"]
    hooks:
      post: scripts/third-party-notices.sh {{ .Os }} {{ .Arch }} dist/notices/{{ .Os }}_{{ .Arch }}/THIRD_PARTY_NOTICES.txt

archives:
  - name_template: "{{ .ProjectName }}_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files:
      - src: .tools/manual
        dst: .
      - src: dist/notices/{{ .Os }}_{{ .Arch }}/THIRD_PARTY_NOTICES.txt
        strip_parent: true

# The packages own no file in /etc/consulhook or /var/lib/consulhook, so no upgrade or removal touches one.
nfpms:
  - file_name_template: "{{ .ProjectName }}_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    formats: [deb, rpm]
    maintainer: "{{ .Env.MAINTAINER }}"
    section: admin
    description: |-
      Consul ACL tokens for Nomad workloads, from login to logout
      consulhook gives every Nomad workload the Consul token for the name that it
      registers, and sees that no token or service instance outlives its allocation.
    umask: 0o022
    rpm:
      # The default is the name of the machine that built it.
      buildhost: localhost
    contents:
      - dst: /etc/consulhook
        type: dir
        file_info: {mode: 0o700}
      - src: .tools/manual/examples/systemd/*
        dst: /usr/lib/systemd/system/
        file_info: {mode: 0o644}
      # Not under /usr/share/doc, which minimal images leave out: the guide's commands read the examples.
      - src: .tools/manual
        dst: /usr/share/consulhook
        type: tree
      - src: dist/notices/{{ .Os }}_{{ .Arch }}/THIRD_PARTY_NOTICES.txt
        dst: /usr/share/consulhook/THIRD_PARTY_NOTICES.txt
        file_info: {mode: 0o644}
    scripts:
      postinstall: scripts/package/postinstall.sh
      postremove: scripts/package/postremove.sh

checksum:
  name_template: checksums.txt

release:
  disable: true
