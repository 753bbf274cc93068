package deploy_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

// server is a process as a set-up describes it.
type server struct {
	host         string
	command, env []string
	// mounts has, for each directory that the process can use, the one here that stands for it.
	mounts map[string]string
	// probes are what must come to answer 200.
	probes []probe
}

type probe struct {
	scheme, path string
	port         int
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	fixture.Must(t, err)
	return string(text)
}

// dirOf returns a new directory with these files, by name.
func dirOf(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		fixture.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func readCompose(t *testing.T, dir string) (servers []server) {
	var file struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
			Volumes     []struct{ Type, Source, Target string }
		}
	}
	fixture.Must(t, yaml.Unmarshal([]byte(readText(t, filepath.Join(dir, "compose.yaml"))), &file))
	volumes := t.TempDir()
	for name, service := range file.Services {
		s := server{host: name, command: service.Command, mounts: map[string]string{}}
		for key, value := range service.Environment {
			s.env = append(s.env, key+"="+value)
		}
		for _, v := range service.Volumes {
			s.mounts[v.Target] = filepath.Join(map[string]string{"bind": dir, "volume": volumes}[v.Type], v.Source)
		}
		servers = append(servers, s)
	}
	return servers
}

// readSystemd follows docs/deploy.md: a NameServer and a broker on each machine, and a console on the first.
func readSystemd(t *testing.T, dir string) (servers []server) {
	for i, host := range regexp.MustCompile(`(?m)^[^#\n].*`).FindAllString(readText(t, filepath.Join(dir, "hosts.txt")), -1) {
		programs := map[string]string{"nameserver": "perigee-nameserver.service", "broker": "perigee-broker@.service"}
		if i == 0 {
			programs["console"] = "perigee-console.service"
		}
		for program, unit := range programs {
			s := server{host: host, mounts: map[string]string{
				"/etc/perigee":         dirOf(t, map[string]string{program + ".toml": readText(t, filepath.Join(dir, program+".toml"))}),
				"/etc/perigee/secrets": filepath.Join(dir, "secrets", "server"),
			}}
			for line := range strings.Lines(strings.ReplaceAll(readText(t, filepath.Join(dir, unit)), "%i", host)) {
				switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
				case "ExecStart":
					s.command = strings.Fields(strings.TrimPrefix(value, "/usr/local/bin/"))
				case "Environment":
					s.env = append(s.env, value)
				case "StateDirectory":
					s.mounts[path.Join("/var/lib", value)] = t.TempDir()
				}
			}
			servers = append(servers, s)
		}
	}
	return servers
}

// object has the fields of Kubernetes objects that decide how a process starts and is reached.
type object struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     struct {
		ClusterIP                string `yaml:"clusterIP"`
		PublishNotReadyAddresses bool   `yaml:"publishNotReadyAddresses"`
		ServiceName              string `yaml:"serviceName"`
		Replicas                 int
		Selector                 struct{ App string }
		VolumeClaimTemplates     []object `yaml:"volumeClaimTemplates"`
		Template                 struct {
			Metadata struct{ Labels struct{ App string } }
			Spec     struct {
				Containers []container
				Volumes    []struct {
					Name      string
					ConfigMap struct{ Name string } `yaml:"configMap"`
					Secret    struct {
						Name string `yaml:"secretName"`
					}
				}
			}
		}
	}
}

type container struct {
	Command, Args []string
	Env           []struct {
		Name, Value string
		ValueFrom   struct {
			FieldRef struct {
				FieldPath string `yaml:"fieldPath"`
			} `yaml:"fieldRef"`
		} `yaml:"valueFrom"`
	}
	Ports []struct {
		Name string
		Port int `yaml:"containerPort"`
	}
	VolumeMounts []struct {
		Name      string
		MountPath string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
	Startup   *httpProbe `yaml:"startupProbe"`
	Liveness  *httpProbe `yaml:"livenessProbe"`
	Readiness *httpProbe `yaml:"readinessProbe"`
}

type httpProbe struct {
	Get struct{ Scheme, Port, Path string } `yaml:"httpGet"`
}

// manifests is a kustomization, with its objects and the files of its secrets.
type manifests struct {
	namespace string
	objects   map[string]object            // by kind/name
	secrets   map[string]map[string]string // by name, and then by file
}

func readKubernetes(t *testing.T, dir string) (servers []server) {
	var kustomization struct {
		Namespace string
		Resources []string
		Secrets   []struct {
			Name  string
			Files []string
		} `yaml:"secretGenerator"`
	}
	fixture.Must(t, yaml.Unmarshal([]byte(readText(t, filepath.Join(dir, "kustomization.yaml"))), &kustomization))
	m := manifests{namespace: kustomization.Namespace, objects: map[string]object{}, secrets: map[string]map[string]string{}}
	for _, secret := range kustomization.Secrets {
		m.secrets[secret.Name] = map[string]string{}
		for _, file := range secret.Files {
			m.secrets[secret.Name][path.Base(file)] = readText(t, filepath.Join(dir, file))
		}
	}
	for _, file := range kustomization.Resources {
		for decoder := yaml.NewDecoder(strings.NewReader(readText(t, filepath.Join(dir, file)))); ; {
			var o object
			err := decoder.Decode(&o)
			if errors.Is(err, io.EOF) {
				break
			}
			fixture.Must(t, err)
			m.objects[o.Kind+"/"+o.Metadata.Name] = o
		}
	}
	for _, o := range m.objects {
		for i := range o.Spec.Replicas {
			servers = append(servers, m.pod(t, o, fmt.Sprint(o.Metadata.Name, "-", i)))
		}
	}
	return servers
}

// host is the name that the cluster's DNS would give a pod.
func (m manifests) host(t *testing.T, owner object, pod string) string {
	service, prefix := m.objects["Service/"+owner.Metadata.Name], ""
	if owner.Kind == "StatefulSet" {
		service, prefix = m.objects["Service/"+owner.Spec.ServiceName], pod+"."
		if service.Spec.ClusterIP != "None" || !service.Spec.PublishNotReadyAddresses {
			t.Fatalf("%s has no name in DNS before it is ready", pod)
		}
	}
	if service.Spec.Selector.App != owner.Spec.Template.Metadata.Labels.App {
		t.Fatalf("no service selects %s", pod)
	}
	return prefix + service.Metadata.Name + "." + m.namespace + ".svc"
}

func (m manifests) pod(t *testing.T, owner object, name string) server {
	c := owner.Spec.Template.Spec.Containers[0]
	s := server{host: m.host(t, owner, name), command: slices.Concat(c.Command, c.Args), mounts: map[string]string{}}
	for _, variable := range c.Env {
		if variable.ValueFrom.FieldRef.FieldPath == "metadata.name" {
			variable.Value = name
		}
		s.env = append(s.env, variable.Name+"="+variable.Value)
		for i := range s.command {
			s.command[i] = strings.ReplaceAll(s.command[i], "$("+variable.Name+")", variable.Value)
		}
	}

	volumes := map[string]string{}
	for _, v := range owner.Spec.Template.Spec.Volumes {
		files := m.objects["ConfigMap/"+v.ConfigMap.Name].Data
		if v.Secret.Name != "" {
			files = m.secrets[v.Secret.Name]
		}
		volumes[v.Name] = dirOf(t, files)
	}
	for _, claim := range owner.Spec.VolumeClaimTemplates {
		volumes[claim.Metadata.Name] = t.TempDir()
	}
	for _, mount := range c.VolumeMounts {
		if s.mounts[mount.MountPath] = volumes[mount.Name]; volumes[mount.Name] == "" {
			t.Fatalf("%s has no volume %s", name, mount.Name)
		}
	}

	ports := map[string]int{}
	for _, p := range c.Ports {
		ports[p.Name] = p.Port
	}
	for _, p := range []*httpProbe{c.Startup, c.Liveness, c.Readiness} {
		if p != nil {
			s.probes = append(s.probes, probe{scheme: strings.ToLower(p.Get.Scheme), port: ports[p.Get.Port], path: p.Get.Path})
		}
	}
	return s
}
