//! Chooses among the GGUF files of a repository or a folder, by their names alone.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

/// What is served when no tag is given and there are several models.
pub const DEFAULT_TAG: &str = "Q4_K_M";

/// A name without its ending, and its count of parts, as in `NAME-00001-of-00003.gguf`.
fn stem_of(name: &str) -> Option<(&str, Option<u32>)> {
    let (stem, _) = name.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))?;
    let split = || {
        let (rest, count) = stem.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let digits = |text: &str| text.parse::<u32>().ok().filter(|number| text.len() == 5 && *number > 0);
        digits(number).and(digits(count)).map(|count| (stem, Some(count)))
    };
    split().or(Some((stem, None)))
}

/// The names of all parts of the model that `name` is a part of.
pub(super) fn parts_of(name: &str) -> Option<Vec<String>> {
    let ((stem, count), ending) = (stem_of(name)?, name.rsplit('.').next()?);
    count.map(|count| (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.{ending}")).collect())
}

fn file_name(name: &str) -> String {
    name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase()
}

pub(super) fn is_projector(name: &str) -> bool {
    stem_of(name).is_some() && file_name(name).contains("mmproj")
}

/// Repositories also hold towers, draft heads and importance matrices in this format.
fn is_model(name: &str) -> bool {
    let own = file_name(name);
    let is_type = |word: &str| {
        let rest = ["q", "iq", "f", "bf"].iter().find_map(|start| word.strip_prefix(start));
        rest.is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
    };
    let is_draft = ["mtp-", "eagle3-", "dflash-"].iter().any(|start| own.starts_with(start));
    !is_projector(name) && !is_draft && (!own.contains("imatrix") || own.split(['-', '.', '_']).any(is_type))
}

/// Where a model's tower may be: beside it or, if its folder is named for its type, one folder up.
pub fn tower_folders(model: &Path) -> impl Iterator<Item = &Path> {
    let name = |path: &Path| path.file_name().map(|name| name.to_string_lossy().into_owned());
    let names = name(model).zip(model.parent().and_then(name));
    let is_for_type = names.is_some_and(|(model, folder)| model.contains(&format!("-{folder}")));
    model.ancestors().skip(1).take(1 + usize::from(is_for_type))
}

/// The GGUF files in a folder and in the folders directly inside it, from there.
pub fn gguf_names(folder: &Path) -> Vec<String> {
    let entries = |folder: &Path| {
        Vec::from_iter(
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .flat_map(|entry| entry.file_name().into_string()),
        )
    };
    let mut names = entries(folder);
    for name in names.clone() {
        names.extend(entries(&folder.join(&name)).iter().map(|inner| format!("{name}/{inner}")));
    }
    names.retain(|name| stem_of(name).is_some() && !file_name(name).starts_with('.'));
    names.sort();
    names
}

/// The files of the model that `tag` names. There are none if no file is a GGUF model.
pub fn choose_gguf(names: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let models = names.iter().filter(|name| is_model(name)).filter_map(|name| Some((stem_of(name)?.0, name)));
    let models = BTreeMap::from_iter(models);
    let tag = tag.filter(|tag| !tag.eq_ignore_ascii_case("latest"));
    let wanted = tag.unwrap_or(DEFAULT_TAG);
    let wanted_stem = stem_of(wanted).map_or(wanted, |(stem, _)| stem).to_ascii_lowercase();

    // `model-Q4_K_M` wins over `model-UD-Q4_K_M` and `model-Q4_K_M-imat`.
    let distance = |stem: &str| {
        let stem = stem.to_ascii_lowercase();
        let has_tag = stem.match_indices(&wanted_stem).any(|(at, found)| {
            let (before, after) = (&stem[..at], &stem[at + found.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
                && (after.is_empty() || after.starts_with(['-', '.', '/']))
        });
        has_tag.then(|| file_name(&stem).split(['-', '.']).count())
    };
    let least = models.keys().filter_map(|stem| distance(stem)).min();
    let mut found =
        Vec::from_iter(models.iter().filter(|(stem, _)| least.is_some() && distance(stem) == least));
    if tag.is_none() && models.len() == 1 {
        found = models.iter().collect();
    }
    let list = |stems: Vec<&&str>| {
        stems.iter().take(40).map(|stem| format!("{stem:?}")).collect::<Vec<_>>().join(", ")
    };
    match found[..] {
        [(_, name)] => Ok(parts_of(name).unwrap_or_else(|| vec![name.to_string()])),
        [] if models.is_empty() => Ok(Vec::new()),
        [] => bail!(
            "it has no GGUF file for {wanted}; end the id with a colon and a tag from {}",
            list(models.keys().collect())
        ),
        _ => bail!(
            "several of its GGUF files are {wanted}; end the id with a colon and one of {}",
            list(found.iter().map(|(stem, _)| *stem).collect())
        ),
    }
}

/// The one vision tower that is worth fetching: the first of 16 bits, or else the first.
pub fn choose_projector<'a>(names: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    names.filter(|name| is_projector(name)).min_by_key(|name| (!file_name(name).contains("f16"), *name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_one_model() {
        let names = "m-BF16.gguf m-f16.gguf m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-Q5_K_M.gguf m.Q4_0-imat.GGUF mmproj-Q6_K.gguf \
            Q8_0/m-Q8_0-00002-of-00002.gguf README.md eagle3-Q6_K.gguf";
        let names = Vec::from_iter(names.split(' ').map(String::from));
        let choose =
            |tag| choose_gguf(&names, tag).map_or_else(|error| error.to_string(), |files| files.join(" "));
        for (tag, start) in [
            (None, "m-Q4_K_M.gguf"),
            (Some("latest"), "m-Q4_K_M.gguf"),
            (Some("ud-q4_k_m"), "m-UD-Q4_K_M.gguf"),
            (Some("F16"), "m-f16.gguf"),
            (Some("m-BF16.gguf"), "m-BF16.gguf"),
            (Some("Q4_0"), "m.Q4_0-imat.GGUF"),
            (Some("Q8_0"), "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf"),
            (Some("Q4_K"), "it has no GGUF file for Q4_K"),
            (Some("Q6_K"), "it has no GGUF file for Q6_K"),
            (Some("K_M"), "several"),
        ] {
            assert!(choose(tag).starts_with(start), "{tag:?}: {}", choose(tag));
        }
        assert_eq!(choose_gguf(&names[..1], None).unwrap(), names[..1]);
        assert!(choose_gguf(&names[..2], None).is_err());
        let names = ["m-Q4_0-imatrix.gguf", "m-imatrix.gguf"].map(String::from);
        assert_eq!(choose_gguf(&names, None).unwrap(), names[..1]);
    }
}
