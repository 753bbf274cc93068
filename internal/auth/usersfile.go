package auth

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/perigeemq/perigee/proto/names"
)

// The limits of a users file.
const (
	maxUsers    = 1000
	maxSecrets  = 4    // of one user
	maxPatterns = 1000 // in one list
	maxFaults   = 10   // reported at once
)

// userName has no colon, at which HTTP Basic credentials are split.
var userName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$`)

const knownKeys = "each [[user]] takes name, secrets, secret_files, secret_env, cluster, and send, consume and admin under topics and groups"

type usersFile struct {
	Users []userEntry `toml:"user"`
}

type userEntry struct {
	Name        string      `toml:"name"`
	Secrets     []string    `toml:"secrets"`
	SecretFiles []string    `toml:"secret_files"`
	SecretEnv   []string    `toml:"secret_env"`
	Cluster     []string    `toml:"cluster"`
	Topics      grantsEntry `toml:"topics"`
	Groups      grantsEntry `toml:"groups"`
}

func (userEntry) String() string { return "[redacted]" }

type grantsEntry struct {
	Send    []string `toml:"send"`
	Consume []string `toml:"consume"`
	Admin   []string `toml:"admin"`
}

// readUsers reads a users file and the secret files that it names. Any text in them may be a secret in the
// wrong place, so its errors give lines and positions, and quote nothing.
func readUsers(files fileSet, path string) (*table, error) {
	text, err := files.read(path)
	if err != nil {
		return nil, fmt.Errorf("auth_file: cannot read %s: %w", path, err)
	}
	var file usersFile
	if err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&file); err != nil {
		return nil, decodingFault(path, text, err)
	}
	if len(file.Users) == 0 || len(file.Users) > maxUsers {
		return nil, fmt.Errorf("%s has %d users; it needs from 1 to %d, each under a [[user]] line", path, len(file.Users), maxUsers)
	}
	lines, err := keyLines(path, text)
	if err != nil {
		return nil, err
	}
	t := &table{byName: make(map[string]*User, len(file.Users))}
	var faults []error
	for i, entry := range file.Users {
		r := userReader{files: files, path: path, index: i, lines: lines}
		user := r.user(&entry)
		if t.byName[user.name] != nil {
			r.fault("name", "an earlier user has this name")
		}
		t.byName[user.name] = user
		if user.server && t.server == nil {
			t.server = user
		}
		faults = append(faults, r.faults...)
	}
	if len(faults) > 0 {
		return nil, errors.Join(faults[:min(len(faults), maxFaults)]...)
	}
	return t, nil
}

// decodingFault leaves out the decoder's message, which may quote the file.
func decodingFault(path string, text []byte, err error) error {
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return fmt.Errorf("%s, line %d: unknown key or table; %s", path, line, knownKeys)
	}
	const form = `write [[user]], then name = "text", and every other key once, as a list: key = ["text"]`
	faulty, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s is not a users file; %s", path, form)
	}
	line, column := faulty.Position()
	hint := form
	lines := strings.Split(string(text), "\n")
	switch content := strings.TrimSpace(lines[min(max(line, 1), len(lines))-1]); {
	case strings.Contains(content, "\r"):
		hint = "lines end in a bare carriage return; save the file with LF or CRLF"
	case strings.ContainsFunc(content, func(r rune) bool { return r == 0 || r > '~' }):
		hint = "the line has a character that is not ASCII, such as a curly quote or a no-break space; retype it, and save the file as UTF-8"
	}
	return fmt.Errorf("%s, line %d, column %d: %s", path, line, column, hint)
}

// place is a key of the file's n-th user. The empty key is its [[user]] line.
type place struct {
	user int
	key  string
}

// keyLines finds the lines, which decoding does not keep. It also refuses what the decoder lets pass but
// would misread: it ignores case, so of topics and Topics one would be lost.
func keyLines(path string, text []byte) (map[place]int, error) {
	lines, user, table := map[place]int{}, -1, ""
	var parser unstable.Parser
	for parser.Reset(text); parser.NextExpression(); {
		expression := parser.Expression()
		var parts []string
		var line int
		for keys := expression.Key(); keys.Next(); {
			parts, line = append(parts, string(keys.Node().Data)), parser.Shape(keys.Node().Raw).Start.Line
		}
		key := strings.Join(parts, ".")
		switch {
		case key != strings.ToLower(key):
			return nil, fmt.Errorf("%s, line %d: keys are in lower case", path, line)
		case expression.Kind == unstable.ArrayTable:
			user, table = user+1, ""
			lines[place{user, ""}] = line
		case user < 0:
			return nil, fmt.Errorf("%s, line %d: start each user with a [[user]] line", path, line)
		case expression.Kind == unstable.Table:
			table = strings.TrimPrefix(key, "user.") + "."
		default:
			lines[place{user, table + key}] = line
		}
	}
	return lines, nil
}

// userReader checks one [[user]].
type userReader struct {
	files  fileSet
	path   string
	index  int
	lines  map[place]int
	faults []error
}

func (r *userReader) fault(key, format string, args ...any) {
	table, _, _ := strings.Cut(key, ".")
	line := cmp.Or(r.lines[place{r.index, key}], r.lines[place{r.index, table}], r.lines[place{r.index, ""}])
	r.faults = append(r.faults, fmt.Errorf("%s, line %d: %s: %s", r.path, line, key, fmt.Sprintf(format, args...)))
}

func (r *userReader) user(entry *userEntry) *User {
	if !userName.MatchString(entry.Name) {
		r.fault("name", "a user needs a name of up to 64 ASCII letters, digits and _.@- that starts with a letter or a digit")
	}
	user := &User{
		name: entry.Name, secrets: r.secrets(entry),
		topics: r.grants("topics", names.Topic, &entry.Topics), groups: r.grants("groups", names.ConsumerGroup, &entry.Groups),
	}
	for i, right := range entry.Cluster {
		switch right {
		case Monitor.String():
			user.monitor = true
		case Admin.String():
			user.admin = true
		case Server.String():
			user.server = true
		default:
			r.fault("cluster", `entry %d is not "monitor", "admin" or "server"`, i+1)
		}
	}
	return user
}

func (r *userReader) secrets(entry *userEntry) []secret {
	if n := len(entry.Secrets) + len(entry.SecretFiles) + len(entry.SecretEnv); n == 0 || n > maxSecrets {
		r.fault("secrets", "the user has %d secrets; give it from 1 to %d in secrets, secret_files and secret_env", n, maxSecrets)
		return nil
	}
	var secrets []secret
	add := func(key string, i int, text string) {
		s, err := newSecret(text)
		if err != nil {
			r.fault(key, "the secret of entry %d %v", i+1, err)
		}
		secrets = append(secrets, s)
	}
	for i, text := range entry.Secrets {
		add("secrets", i, text)
	}
	for i, path := range entry.SecretFiles {
		if !filepath.IsAbs(path) {
			path = filepath.Join(filepath.Dir(r.path), path)
		}
		if text, err := r.files.read(path); err != nil {
			r.fault("secret_files", "cannot read entry %d: %v", i+1, err)
		} else {
			add("secret_files", i, strings.TrimSpace(string(text)))
		}
	}
	for i, variable := range entry.SecretEnv {
		if text, ok := os.LookupEnv(variable); !ok {
			r.fault("secret_env", "entry %d is not the name of a variable that is set", i+1)
		} else {
			add("secret_env", i, strings.TrimSpace(text))
		}
	}
	return secrets
}

func (r *userReader) grants(key string, kind names.Kind, entry *grantsEntry) grants {
	return grants{
		send:    r.patterns(key+".send", kind, entry.Send),
		consume: r.patterns(key+".consume", kind, entry.Consume),
		admin:   r.patterns(key+".admin", kind, entry.Admin),
	}
}

func (r *userReader) patterns(key string, kind names.Kind, list []string) patterns {
	p := patterns{exact: map[string]bool{}}
	if len(list) > maxPatterns {
		r.fault(key, "the list has %d entries; the limit is %d", len(list), maxPatterns)
		return p
	}
	for i, pattern := range list {
		name, open := strings.CutSuffix(pattern, "*")
		switch {
		case pattern != "*" && kind.Check(name) != nil:
			r.fault(key, "entry %d is neither a valid name nor the start of one followed by *", i+1)
		case open:
			p.prefixes = append(p.prefixes, name)
		default:
			p.exact[name] = true
		}
	}
	return p
}
