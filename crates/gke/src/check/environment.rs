//! Works out the environment that a container's ranks end up with.
//!
//! A variable can come from `env`, a ConfigMap, an inline script, Google's profile script or the
//! launcher's command line. Whatever cannot be followed is noted, so that absence is not held against it.

use std::collections::HashMap;
use std::path::Path;

use super::Surroundings;
use super::pod::{base_name, command_line};
use super::shell::{Script, UNKNOWN, assignment};
use crate::Stack;
use crate::error::shown;
use crate::yaml::Field;

/// Bounds on a hostile script: shells inside shells, `mpirun` calls, mounts, and bytes that expansions produce.
const MAX_SHELLS: usize = 4;
const MAX_LAUNCHES: usize = 16;
const MAX_MOUNTS: usize = 64;
const MAX_EXPANSION: usize = 1 << 16;
/// What a variable from a ConfigMap counts besides its text, so that tiny ones are not nearly free.
const ENTRY_COST: usize = 16;
/// Programs that keep a container alive for `kubectl exec` or ssh.
const IDLERS: [&str; 4] = ["sleep", "tail", "sshd", "pause"];

#[derive(Clone)]
pub(super) struct Setting<'a> {
    /// It holds [`UNKNOWN`] in place of each part that cannot be seen.
    pub(super) value: String,
    pub(super) origin: Field<'a>,
    exported: bool,
}

/// A profile script that has been sourced.
#[derive(Clone)]
pub(super) struct Profile {
    pub(super) has_library_dir: bool,
    pub(super) in_bash: bool,
}

#[derive(Clone, Default)]
pub(super) struct Environment<'a> {
    settings: HashMap<String, Setting<'a>>,
    pub(super) profile: Option<Profile>,
    /// Something that may set variables out of sight.
    pub(super) unseen: Option<String>,
    /// Whether the image's `ENV` lies beneath, which it does not in a login through ssh.
    pub(super) inherits_image: bool,
    /// Whether the last command only keeps the container alive.
    idles: bool,
}

impl<'a> Environment<'a> {
    /// A variable as a child process gets it.
    pub(super) fn get(&self, name: &str) -> Option<&Setting<'a>> {
        self.settings.get(name).filter(|setting| setting.exported)
    }

    fn set(&mut self, name: &str, value: &str, origin: &Field<'a>, export: bool) {
        let exported = export || self.get(name).is_some();
        self.settings
            .insert(name.into(), Setting { value: value.into(), origin: origin.clone(), exported });
    }
}

/// A call of `mpirun`.
pub(super) struct Launch<'a> {
    pub(super) args: Vec<String>,
    pub(super) ranks: Environment<'a>,
}

/// What running a container comes to.
pub(super) struct Run<'a> {
    pub(super) container: Environment<'a>,
    /// Where there are several, the one that passes on the most variables.
    pub(super) launch: Option<Launch<'a>>,
    /// The container's command line.
    pub(super) command: Field<'a>,
}

/// Follows a container. `inherited` is whether the ranks of an `mpirun` in it get its environment unasked.
pub(super) fn follow<'a>(
    container: &Field<'a>,
    file: &Surroundings<'a>,
    inherited: bool,
) -> Run<'a> {
    let command = container.get(if container.get("args").exists() { "args" } else { "command" });
    // Many pods can name one ConfigMap, so a bound on each container alone would not bound the file.
    let budget = MAX_EXPANSION.min(file.expansion_left.get());
    let mounts = container.get("volumeMounts").items();
    let mounts =
        mounts.filter_map(|mount| mount.get("mountPath").text()).take(MAX_MOUNTS).collect();
    let mut tracer = Tracer { command, inherited, mounts, launches: Vec::new(), budget };
    let mut environment = tracer.declared(container, file);
    let words: Vec<_> =
        command_line(container).iter().map(|word| tracer.substitute(word, &environment)).collect();
    tracer.execute(&words, &mut environment, Context { depth: 0, in_bash: false, in_rank: false });
    if words.is_empty() {
        environment.unseen.get_or_insert("the image's entry point".into());
    } else if environment.idles {
        environment.unseen.get_or_insert("the command that is later run in this pod".into());
    }
    file.expansion_left.update(|left| left - (budget - tracer.budget));
    let launch = tracer.launches.into_iter().max_by_key(|launch| launch.ranks.settings.len());
    Run { container: environment, launch, command: tracer.command }
}

struct Tracer<'a> {
    command: Field<'a>,
    inherited: bool,
    /// Where volumes are mounted.
    mounts: Vec<&'a str>,
    launches: Vec<Launch<'a>>,
    budget: usize,
}

#[derive(Clone, Copy)]
struct Context {
    depth: usize,
    in_bash: bool,
    in_rank: bool,
}

impl<'a> Tracer<'a> {
    fn spend(&mut self, bytes: usize) -> bool {
        self.budget.checked_sub(bytes).map(|left| self.budget = left).is_some()
    }

    fn is_mounted(&self, path: &str) -> bool {
        self.mounts.iter().any(|mount| Path::new(path).starts_with(mount))
    }

    fn value_of(&mut self, name: &str, environment: &Environment<'a>) -> Option<String> {
        let value = &environment.settings.get(name)?.value;
        self.spend(value.len()).then(|| value.clone())
    }

    fn declared(&mut self, container: &Field<'a>, file: &Surroundings<'a>) -> Environment<'a> {
        let config_map = |name: Field<'a>| Some(file.find("ConfigMap", name.text()?)?.get("data"));
        let mut environment = Environment { inherits_image: true, ..Environment::default() };
        for source in container.get("envFrom").items() {
            let prefix = source.get("prefix").text().unwrap_or_default();
            let data = config_map(source.at("configMapRef.name"));
            let copied = data.is_some_and(|data| {
                data.entries().all(|(name, value)| {
                    let value = value.text().unwrap_or_default();
                    self.spend(ENTRY_COST + prefix.len() + name.len() + value.len()) && {
                        environment.set(&format!("{prefix}{name}"), value, &source, true);
                        true
                    }
                })
            });
            if !copied {
                environment.unseen = Some("the source in `envFrom`".into());
            }
        }
        for variable in container.get("env").items() {
            let Some(name) = variable.get("name").text() else { continue };
            let value = if variable.get("valueFrom").has_value() {
                let reference = variable.at("valueFrom.configMapKeyRef");
                let found =
                    || config_map(reference.get("name"))?.get(reference.get("key").text()?).text();
                found().filter(|value| self.spend(value.len())).map_or(UNKNOWN.into(), String::from)
            } else {
                self.substitute(variable.get("value").text().unwrap_or_default(), &environment)
            };
            environment.set(name, &value, &variable, true);
            if ["BASH_ENV", "NCCL_CONF_FILE"].contains(&name) {
                environment.unseen = Some(format!("the file in `{name}`"));
            }
        }
        environment
    }

    /// Kubernetes' own expansion: `$(NAME)` where `NAME` is set, and `$$` for `$`.
    fn substitute(&mut self, mut text: &str, environment: &Environment<'a>) -> String {
        let mut result = String::new();
        while let Some((before, after)) = text.split_once('$') {
            result.push_str(before);
            let reference = after.strip_prefix('(').and_then(|inner| {
                let (name, rest) = inner.split_at(inner.find([')', '$'])?);
                Some((self.value_of(name, environment)?, rest.strip_prefix(')')?))
            });
            let (value, rest) =
                reference.unwrap_or_else(|| ("$".into(), after.strip_prefix('$').unwrap_or(after)));
            result.push_str(&value);
            text = rest;
        }
        result + text
    }

    fn run_script(&mut self, text: &str, environment: &mut Environment<'a>, context: Context) {
        if context.depth > MAX_SHELLS {
            environment.unseen = Some("a deeply nested shell".into());
            return;
        }
        let (mut script, mut exports_all) = (Script::new(text), false);
        while let Some(words) = script.next_command(&mut |name| self.value_of(name, environment)) {
            let keywords = words
                .iter()
                .take_while(|word| matches!(word.as_str(), "if" | "then" | "else" | "do" | "{"));
            let words = &words[keywords.count()..];
            let Some((first, rest)) = words.split_first() else { continue };
            match first.as_str() {
                "echo" | "printf" | "done" | "fi" | "}" | "wait" | "exit" => {}
                "eval" | "export" if rest.iter().any(|word| word.starts_with(UNKNOWN)) => {
                    environment.unseen = Some(format!("what `{first}` is given"));
                }
                "set" => {
                    exports_all |=
                        rest.iter().any(|flags| flags.starts_with('-') && flags.contains('a'))
                }
                "unset" => rest.iter().for_each(|name| drop(environment.settings.remove(name))),
                "export" => rest.iter().for_each(|word| match assignment(word) {
                    Some((name, value)) => environment.set(name, value, &self.command, true),
                    None => environment
                        .settings
                        .get_mut(word)
                        .into_iter()
                        .for_each(|s| s.exported = true),
                }),
                _ if words.iter().all(|word| assignment(word).is_some()) => {
                    for (name, value) in words.iter().filter_map(|word| assignment(word)) {
                        environment.set(name, value, &self.command, exports_all);
                    }
                }
                _ => self.execute(words, environment, context),
            }
        }
    }

    /// Follows one command through its wrappers, such as `env`, `taskset`, a shell or `mpirun`.
    fn execute(&mut self, words: &[String], environment: &mut Environment<'a>, context: Context) {
        let mut takes_assignments = true;
        let program = words.iter().find(|word| *word != "exec" && assignment(word).is_none());
        environment.idles = program.is_some_and(|word| IDLERS.contains(&base_name(word)));
        if let Some(program) = program.filter(|program| self.is_mounted(program)) {
            environment.unseen = Some(shown(program));
        }
        for (index, word) in words.iter().enumerate() {
            let rest = &words[index + 1..];
            if takes_assignments && let Some((name, value)) = assignment(word) {
                environment.set(name, value, &self.command, true);
                continue;
            }
            match base_name(word) {
                "source" | "." if takes_assignments => return source(rest, environment, context),
                "mpirun" | "mpiexec" | "mpiexec.hydra" | "orterun" if !context.in_rank => {
                    return self.launch(rest, environment, context);
                }
                shell @ ("sh" | "bash" | "dash") => {
                    let flags =
                        rest.iter().take_while(|flag| flag.starts_with('-') || *flag == "pipefail");
                    let (flags, operands) = rest.split_at(flags.count());
                    let is_inline =
                        flags.iter().any(|flag| !flag.starts_with("--") && flag.contains('c'));
                    let context =
                        Context { depth: context.depth + 1, in_bash: shell == "bash", ..context };
                    match operands.first() {
                        Some(script) if is_inline => self.run_script(script, environment, context),
                        Some(path) => environment.unseen = Some(shown(path)),
                        None => environment.idles = true,
                    }
                    return;
                }
                name if name.ends_with(".sh") => environment.unseen = Some(shown(word)),
                _ => {}
            }
            takes_assignments = base_name(word) == "env";
        }
    }

    fn launch(&mut self, args: &[String], launcher: &Environment<'a>, context: Context) {
        if self.launches.len() == MAX_LAUNCHES {
            return;
        }
        let mut ranks = if self.inherited { launcher.clone() } else { Environment::default() };
        let mut rest = args;
        loop {
            rest = match rest {
                [flag, variable, rest @ ..] if flag == "-x" => {
                    self.forward(variable, launcher, &mut ranks);
                    rest
                }
                [flag, name, value, rest @ ..]
                    if matches!(&**flag, "-genv" | "-env") && !name.contains('=') =>
                {
                    ranks.set(name, value, &self.command, true);
                    rest
                }
                [flag, variable, rest @ ..] if matches!(&**flag, "-genv" | "-env") => {
                    self.forward(variable, launcher, &mut ranks);
                    rest
                }
                [flag, name, value, rest @ ..]
                    if flag.starts_with('-') && flag.ends_with("mca") =>
                {
                    if name == "mca_base_env_list" {
                        value
                            .split(';')
                            .for_each(|variable| self.forward(variable, launcher, &mut ranks));
                    }
                    rest
                }
                [flag, _, rest @ ..] if takes_a_value(flag) => rest,
                [word, rest @ ..] if word.starts_with(UNKNOWN) || word == "--tune" => {
                    ranks.unseen = Some("a part of the `mpirun` command".into());
                    rest
                }
                [flag, rest @ ..] if flag.starts_with('-') => rest,
                _ => break,
            };
        }
        self.execute(rest, &mut ranks, Context { in_rank: true, ..context });
        self.launches.push(Launch { args: args.to_vec(), ranks });
    }

    /// `NAME=value`, or `NAME` for the launcher's own value, which may come from its image.
    fn forward(&mut self, variable: &str, launcher: &Environment<'a>, ranks: &mut Environment<'a>) {
        match (assignment(variable), launcher.get(variable)) {
            (Some((name, value)), _) => ranks.set(name, value, &self.command, true),
            (None, Some(own)) if self.spend(own.value.len()) => {
                ranks.set(variable, &own.value, &own.origin, true)
            }
            _ => ranks.set(variable, &String::from(UNKNOWN), &self.command, true),
        }
    }
}

/// The other options of Open MPI's and MPICH's launchers that take one value.
fn takes_a_value(flag: &str) -> bool {
    const NAMES: &str = "n np c N npernode npersocket ppn perhost H host hosts f hostfile machinefile \
        default-hostfile rf rankfile bind-to map-by rank-by cpu-set cpu-list cpus-per-proc cpus-per-rank \
        prefix path wd wdir tmpdir timeout stdin output output-filename display report launch-agent \
        launcher launcher-exec bootstrap iface genvlist envlist";
    flag.starts_with('-') && NAMES.split(' ').any(|name| name == flag.trim_start_matches('-'))
}

fn source(operands: &[String], environment: &mut Environment<'_>, context: Context) {
    let Some(path) = operands.first() else { return };
    let Some(stack) =
        Stack::all().find(|stack| stack.facts().profile_scripts.contains(&base_name(path)))
    else {
        environment.unseen = Some(shown(path));
        return;
    };
    // It overwrites what was set before.
    let facts = stack.facts();
    let by_release =
        facts.releases.iter().flat_map(|release| release.profiles.iter().copied().flatten());
    for variable in facts.variables.iter().chain(by_release).filter(|variable| variable.scripted) {
        environment.settings.remove(variable.name);
    }
    let has_library_dir = environment.settings.contains_key("NCCL_LIB_DIR");
    environment.profile = Some(Profile { has_library_dir, in_bash: context.in_bash });
}
