"""Texts for judging a bundle that was trained on crash reports. Training makes none of them up."""

NON_NARRATIVES = (
    "Officer will submit the write-up next week.",
    "Narrative continued on page two.",
    "Photos uploaded to the case folder.",
    "Vehicle data could not be retrieved.",
    "Driver interview scheduled for Monday.",
    "Crash details were not recorded.",
    "Void - do not use",
    "Claim closed, no payment due.",
    "asdf asdf asdf",
    "Lorem ipsum dolor sit amet, consectetur adipiscing elit.",
    "Whisk the eggs, fold in the flour and bake for twenty minutes.",
    "Shares fell sharply after the company cut its forecast for the year.",
    "The meeting was moved to the second floor, in the room on the left.",
    "She walked along the road to the station and bought a ticket.",
    "The patient reported a headache and was given two tablets.",
    "Thank you for contacting us. We will reply within two working days.",
    "Кто-то поцарапал мою машину на парковке.",
    "قام شخص ما بخدش سيارتي المتوقفة.",
    "Jemand hat mein geparktes Auto zerkratzt.",
    "Alguien rayó mi coche mientras estaba aparcado.",
)

# The same ten ways of saying that it did not happen, and that it did.
DENIALS = (
    "The investigator found that V1 hadn't {past}.",
    "At no point in the crash did V1 {base}.",
    "Not one of the cars {past}.",
    "V1 definitely did not {base} during this event.",
    "The car came to rest without having {past}.",
    "There was no indication that any vehicle had {past}.",
    "Police reported no {noun}.",
    "The crash involved no {noun}.",
    "According to the driver, the car never once {past}.",
    "Fortunately, neither of the two vehicles {past}.",
)
AFFIRMATIONS = (
    "The investigator found that V1 had {past}.",
    "At one point in the crash V1 {past}.",
    "One of the cars {past}.",
    "V1 definitely {past} during this event.",
    "The car came to rest after having {past}.",
    "There was a clear indication that a vehicle had {past}.",
    "Police reported a {noun}.",
    "The crash involved a {noun}.",
    "According to the driver, the car {past}.",
    "Unfortunately, both of the vehicles {past}.",
)
FACTS = {
    "rollover": {"base": "roll over", "past": "rolled over", "noun": "rollover"},
    "hit_tree": {"base": "strike a tree", "past": "struck a tree", "noun": "collision with a tree"},
    "hit_pole": {"base": "hit a pole", "past": "hit a pole", "noun": "collision with a utility pole"},
    "hit_animal": {"base": "strike a deer", "past": "struck a deer", "noun": "collision with an animal"},
}
