# Run through `make dist`, which sets VERSION and fills .tools/manual.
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

archives:
  - name_template: "{{ .ProjectName }}_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files:
      - src: .tools/manual
        dst: .

checksum:
  name_template: checksums.txt

release:
  disable: true
